/* Follows the driver's state by watching what the service thread reads and answers.
 *
 * So the gate is right whichever tool drives the steps, and no tool has to stay alive to open it.
 * docs/checkpointing.md describes the messages.
 */
#include "guard.h"

#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define MESSAGE_BYTES 2064
#define CUDA_ERROR_NOT_READY 600
#define DRAIN_TIMEOUT (5000 * MILLISECOND)

/* These are a private channel's numbers. On the shared pipe of driver 575, each is one less. */
enum opcode { NO_MESSAGE, GET_STATE, ACTION, TOGGLE };
enum step { LOCK, CHECKPOINT, RESTORE, UNLOCK };
enum state { RUNNING, LOCKED, CHECKPOINTED, FAILED, UNKNOWN = -1 };

struct message {
    uint32_t opcode, step, lock_timeout_ms, gpu_pairs;
};

static struct libcuda library;
/* An application's thread can close the gate too. Whoever changes the gate or the state holds this.
 */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static _Atomic enum state state;
static _Atomic bool is_gating; /* whether the slots lead to the gate */
static _Atomic bool is_holding;
static bool may_have_ungated_calls;
static struct step_hooks step_hooks;
/* The guard counts as on only once it has followed a message and its reply. */
static bool has_understood_a_message;
static bool has_seen_unknown_message;
static _Atomic uint32_t placement = 1;

/* The message that the service thread has read, and has yet to answer. */
static struct {
    _Atomic enum opcode opcode;
    enum step step;
    bool cancelled;
} current;

/* Brings the slots and the gate into line with the options and the driver's state. */
static void update_gate(void)
{
    /* Slices have to be made whole before an export, so they need every call to be seen. */
    is_gating =
        is_holding || status->copy.sliced_bytes || (enabled(OPTION_GUARD) && state != UNKNOWN);
    /* A failed process never runs again, so it is better off with the driver's errors. */
    bool paused = state != RUNNING && state != FAILED;
    gate_set(is_gating && paused ? PHASE_PAUSED : is_holding ? PHASE_PARKED : PHASE_OPEN);

    enum rerouting rerouting = is_gating ? reroute_entries() : REROUTED_NONE;
    if (rerouting == REROUTING_FAILED && !is_holding) {
        is_gating = false;
        gate_set(PHASE_OPEN);
    } else if (rerouting == REROUTED_SOME) {
        may_have_ungated_calls = true;
        status->guard.last_work_at = now(); /* work may have gone by unseen */
    }
    if (!is_gating)
        restore_entries();

    if (rerouting == REROUTING_FAILED)
        status->guard.state = GUARD_UNSUPPORTED;
    else if (has_understood_a_message)
        status->guard.state = is_gating ? GUARD_ON : GUARD_OFF;
    else
        status->guard.state = has_seen_unknown_message ? GUARD_UNKNOWN_MESSAGES : GUARD_OFF;
}

bool guard_start(const struct libcuda *libcuda, bool is_starting, handler_finder *find_handler,
                 struct step_hooks hooks)
{
    if (!find_entries(libcuda, find_handler) || !gate_start())
        return false;
    library = *libcuda;
    step_hooks = hooks;
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    is_holding = false;
    state = is_starting ? RUNNING : UNKNOWN;
    has_understood_a_message = has_seen_unknown_message = false;
    current.opcode = NO_MESSAGE;
    update_gate();
    return true;
}

static bool close_and_drain(enum phase phase, uint64_t deadline)
{
    gate_set(phase);
    if (!gate_drain(deadline) ||
        (may_have_ungated_calls && !await_ungated_calls(&library, deadline)))
        return false;
    may_have_ungated_calls = false;
    return true;
}

/* The driver can hold a call that overlaps the lock, even a query, until the unlock. The guard
 * could not tell that from a call that may still crash, so it first waits for all calls to end. */
static bool close_for_lock(struct message *message)
{
    uint64_t began = now(), timeout = message->lock_timeout_ms * MILLISECOND;
    gate_set(PHASE_LOCKING);
    uint64_t deadline = timeout ? began + timeout : NO_DEADLINE;
    /* A call that the gate never saw would go on at a park's unlock, so it has to end first. */
    if (!(status->park.is_coming ? close_and_drain(PHASE_LOCKING, deadline) : gate_drain(deadline)))
        return false;
    uint64_t spent_ms = (now() - began) / MILLISECOND;
    if (timeout)
        message->lock_timeout_ms -=
            spent_ms < message->lock_timeout_ms ? spent_ms : message->lock_timeout_ms - 1;
    return true;
}

/* A restore goes ahead even if a call does not end, or else the process would stay frozen. */
static void close_for_restore(void)
{
    gate_set(PHASE_COPYING);
    gate_drain(now() + DRAIN_TIMEOUT);
}

bool guard_sees_restore(void)
{
    return state == CHECKPOINTED &&
           (current.opcode == TOGGLE || (current.opcode == ACTION && current.step == RESTORE));
}

bool guard_sees_lock(void)
{
    return state == LOCKED;
}

bool guard_sees_checkpoint(void)
{
    return state == CHECKPOINTED;
}

/* Without a guard nothing is known, and nothing is parked. */
bool guard_sees_running(void)
{
    return state == RUNNING || state == UNKNOWN;
}

bool guard_watches_a_context(void)
{
    return is_gating && state != CHECKPOINTED;
}

void guard_hold(bool on)
{
    if (on == is_holding)
        return;
    pthread_mutex_lock(&mutex);
    is_holding = on;
    update_gate();
    pthread_mutex_unlock(&mutex);
}

bool guard_hold_other_calls(uint64_t deadline)
{
    pthread_mutex_lock(&mutex);
    if (state != RUNNING || is_holding || current.opcode || !is_gating) {
        pthread_mutex_unlock(&mutex);
        return false;
    }
    bool is_alone = close_and_drain(PHASE_LOCKING, deadline);
    if (!is_alone)
        guard_release_other_calls();
    return is_alone;
}

void guard_release_other_calls(void)
{
    is_holding = status->park.parked_bytes;
    gate_set(is_holding ? PHASE_PARKED : PHASE_OPEN);
    pthread_mutex_unlock(&mutex);
}

bool guard_is_holding(void)
{
    return is_holding && state == RUNNING;
}

uint32_t guard_placement(void)
{
    return placement;
}

/* Returns false if calls are still inside the driver, so that the step must not be taken. */
static bool close_gate_for_step(struct message *message)
{
    bool toggles = current.opcode == TOGGLE;
    if (state == RUNNING && toggles) /* a lock and a checkpoint, with no message between */
        return close_and_drain(PHASE_LOCKING, NO_DEADLINE);
    if (state == RUNNING && current.step == LOCK)
        return close_for_lock(message);
    if (state == LOCKED && !toggles && current.step == CHECKPOINT)
        return close_and_drain(PHASE_COPYING, now() + DRAIN_TIMEOUT);
    /* The lock may have come while libcuda was still loading the helper. */
    if (!has_understood_a_message && current.step == CHECKPOINT)
        return close_and_drain(PHASE_LOCKING, now() + DRAIN_TIMEOUT);
    if (guard_sees_restore())
        close_for_restore();
    return true;
}

/* The inode of the pipe behind `fd`, or 0 if that is no pipe. */
static uint64_t pipe_identity(int fd)
{
    /* glibc before 2.33 has no symbol for fstat(). */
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
    current.cancelled = false;
    if (current.opcode != ACTION && current.opcode != TOGGLE)
        return;
    placement += current.opcode == ACTION && current.step == RESTORE && message->gpu_pairs;
    bool locks = state == RUNNING && (current.opcode == TOGGLE || current.step == LOCK);
    bool toggles = current.opcode == TOGGLE;
    bool checkpoints = state == LOCKED ? toggles || current.step == CHECKPOINT : locks && toggles;
    bool park_is_pending = is_holding && !status->park.parked_bytes;
    current.cancelled = locks && (park_is_pending || !step_hooks.before_lock());
    update_gate();
    current.cancelled = current.cancelled || (is_gating && !close_gate_for_step(message)) ||
                        (checkpoints && !step_hooks.before_checkpoint());
    /* The driver still has to send a reply, so it is given a harmless question in its place. */
    if (current.cancelled)
        *message = (struct message){.opcode = GET_STATE - opcode_shift};
}

void guard_after_read(int fd, void *buffer, size_t bytes)
{
    pthread_mutex_lock(&mutex);
    if (bytes == MESSAGE_BYTES && pipe_identity(fd)) {
        on_message(buffer, is_shared_pipe(fd));
    } else if (!has_understood_a_message && pipe_identity(fd)) {
        has_seen_unknown_message = true;
        update_gate();
    }
    pthread_mutex_unlock(&mutex);
}

/* The service thread also writes eight bytes to wake other threads, but never to a pipe. */
bool guard_expects_reply(int fd, size_t bytes)
{
    return bytes == sizeof(struct reply) && current.opcode && on_service_thread() &&
           pipe_identity(fd);
}

void guard_before_reply(struct reply *reply)
{
    static const enum state after[] = {
        [LOCK] = LOCKED, [CHECKPOINT] = CHECKPOINTED, [RESTORE] = LOCKED, [UNLOCK] = RUNNING};
    pthread_mutex_lock(&mutex);
    bool was_locked = state == LOCKED;
    if (current.cancelled)
        reply->result = CUDA_ERROR_NOT_READY;
    else if (current.opcode == ACTION && reply->result == 0 && current.step <= UNLOCK)
        state = after[current.step];
    else if (current.opcode == TOGGLE || (current.opcode == GET_STATE && reply->result == 0))
        state = (enum state)reply->state;
    if (was_locked && state == RUNNING) {
        is_holding = status->park.parked_bytes ||
                     (status->command == COMMAND_PARK && is_gating && !may_have_ungated_calls);
        status->park.is_coming = false;
    }
    has_understood_a_message |= reply->result == 0;
    current.opcode = NO_MESSAGE;
    update_gate();
    pthread_mutex_unlock(&mutex);
}
