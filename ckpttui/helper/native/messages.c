/* Follows the driver's state by watching what the service thread reads and answers.
 *
 * So the gate is right whichever tool drives the steps, and no tool has to stay alive to open it.
 * docs/checkpointing.md describes the messages.
 */
#include "guard.h"

#include <errno.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MESSAGE_BYTES 2064
#define CUDA_ERROR_NOT_READY 600
#define DRAIN_PATIENCE (5000 * MILLISECOND)

/* As on a private channel. On the shared pipe of driver 575, each is one less. */
enum opcode { NO_MESSAGE, GET_STATE, ACTION, TOGGLE };
enum step { LOCK, CHECKPOINT, RESTORE, UNLOCK };
enum state { RUNNING, LOCKED, CHECKPOINTED, FAILED, UNKNOWN = -1 };

struct message {
    uint32_t opcode, step, lock_timeout_ms;
};

struct reply {
    uint32_t result, state;
};

static struct libcuda library;
static enum state state;
static bool may_have_stragglers;

/* The message that the service thread has read, and has yet to answer. */
static struct {
    _Atomic enum opcode opcode;
    enum step step;
    bool called_off;
} current;

/* Brings the slots and the gate into line with the options and the driver's state. */
static void settle(void)
{
    enum guard_state guard = enabled(OPTION_GUARD) && state != UNKNOWN ? GUARD_ON : GUARD_OFF;
    /* A failed process never runs again, so it is better off with the driver's errors. */
    bool paused = state != RUNNING && state != FAILED;
    gate_set(guard == GUARD_ON && paused ? PHASE_STILL : PHASE_OPEN);

    enum rerouting rerouting = guard == GUARD_ON ? reroute_entries() : REROUTED_NONE;
    if (rerouting == REROUTING_FAILED) {
        guard = GUARD_UNSUPPORTED;
        gate_set(PHASE_OPEN);
    } else if (rerouting == REROUTED_SOME) {
        may_have_stragglers = true;
        status->last_work_at = now(); /* work may have gone by unseen */
    }
    if (guard != GUARD_ON)
        restore_entries();
    status->guard = guard;
}

bool guard_start(const struct libcuda *libcuda, bool known_to_run)
{
    if (!find_entries(libcuda) || !gate_start())
        return false;
    library = *libcuda;
    state = known_to_run ? RUNNING : UNKNOWN;
    current.opcode = NO_MESSAGE;
    settle();
    return true;
}

/* A call that overlaps the lock, even a query, can be held inside the driver until the unlock.
 * That would look like one that may crash at any moment, so all calls are drained first. */
static bool close_for_lock(struct message *message)
{
    uint64_t began = now(), timeout = message->lock_timeout_ms * MILLISECOND;
    gate_set(PHASE_LOCKING);
    if (!gate_drain(timeout ? began + timeout : NO_DEADLINE))
        return false;
    uint64_t spent_ms = (now() - began) / MILLISECOND;
    if (timeout)
        message->lock_timeout_ms -=
            spent_ms < message->lock_timeout_ms ? spent_ms : message->lock_timeout_ms - 1;
    return true;
}

static bool close_for_checkpoint(enum phase phase, uint64_t deadline)
{
    gate_set(phase);
    if (!gate_drain(deadline) || (may_have_stragglers && !await_stragglers(&library, deadline)))
        return false;
    may_have_stragglers = false;
    return true;
}

/* A restore goes ahead whatever happens: calling it off would keep the process frozen. */
static void close_for_restore(void)
{
    gate_set(PHASE_MOVING);
    gate_drain(now() + DRAIN_PATIENCE);
}

/* False if calls are still inside the driver, so that the step must not be taken. */
static bool make_safe(struct message *message)
{
    bool toggles = current.opcode == TOGGLE;
    if (state == RUNNING && toggles) /* a lock and a checkpoint, with no message between */
        return close_for_checkpoint(PHASE_LOCKING, NO_DEADLINE);
    if (state == RUNNING && current.step == LOCK)
        return close_for_lock(message);
    if (state == LOCKED && !toggles && current.step == CHECKPOINT)
        return close_for_checkpoint(PHASE_MOVING, now() + DRAIN_PATIENCE);
    if (state == CHECKPOINTED && (toggles || current.step == RESTORE))
        close_for_restore();
    return true;
}

/* The inode of the pipe behind `fd`, or 0 if that is no pipe. */
static uint64_t pipe_identity(int fd)
{
    /* A raw call: glibc before 2.33 has no symbol for fstat. */
    struct stat found;
    return syscall(SYS_fstat, fd, &found) == 0 && S_ISFIFO(found.st_mode) ? found.st_ino : 0;
}

/* The service thread's name spells the fd of the pipe that all clients share. */
static bool is_shared_pipe(int fd)
{
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    name[2] = '0', name[3] = 'x';
    const char *digits = name + 2;
    return pipe_identity(fd) == pipe_identity((int)(parse_number(&digits) >> 22));
}

static void on_message(struct message *message, uint32_t opcode_shift)
{
    uint32_t opcode = message->opcode + opcode_shift;
    current.opcode = opcode <= TOGGLE ? opcode : NO_MESSAGE;
    current.step = message->step;
    current.called_off = false;
    if (current.opcode != ACTION && current.opcode != TOGGLE)
        return;
    settle();
    /* The driver still has to send a reply, so it is given a harmless question in its place. */
    current.called_off = status->guard == GUARD_ON && !make_safe(message);
    if (current.called_off)
        *message = (struct message){.opcode = GET_STATE - opcode_shift};
}

ssize_t guarded_read(int fd, void *buffer, size_t bytes)
{
    ssize_t got = read(fd, buffer, bytes);
    int error = errno;
    if (got == MESSAGE_BYTES && on_service_thread() && pipe_identity(fd))
        on_message(buffer, is_shared_pipe(fd));
    errno = error;
    return got;
}

static void on_reply(struct reply *reply)
{
    static const enum state after[] = {
        [LOCK] = LOCKED, [CHECKPOINT] = CHECKPOINTED, [RESTORE] = LOCKED, [UNLOCK] = RUNNING};
    if (current.called_off)
        reply->result = CUDA_ERROR_NOT_READY;
    else if (current.opcode == ACTION && reply->result == 0 && current.step <= UNLOCK)
        state = after[current.step];
    else if (current.opcode == TOGGLE || (current.opcode == GET_STATE && reply->result == 0))
        state = (enum state)reply->state;
    current.opcode = NO_MESSAGE;
    settle();
}

/* The service thread also writes eight bytes to wake other threads, but never to a pipe. */
ssize_t guarded_write(int fd, const void *buffer, size_t bytes)
{
    struct reply reply;
    if (bytes != sizeof reply || !current.opcode || !on_service_thread() || !pipe_identity(fd))
        return write(fd, buffer, bytes);
    memmove(&reply, buffer, sizeof reply);
    finish_step(); /* whoever gets the reply may dump or read the image at once */
    on_reply(&reply);
    return write(fd, &reply, sizeof reply);
}
