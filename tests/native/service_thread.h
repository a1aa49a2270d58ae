/* Plays libcuda's service thread, for a program that is linked to the stand-in's libcuda. */
#include "helper.h"

#include <assert.h>
#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { GET_STATE = 1, ACTION, TOGGLE };
enum { LOCK, CHECKPOINT, RESTORE, UNLOCK };
enum { RUNNING, LOCKED, CHECKPOINTED };

int InitializeInjection(void);
void standin_init(void);
void standin_set_state(uint64_t state);
void standin_set_kernel_module(void *function);
int standin_poll(struct pollfd *fds, nfds_t count, int timeout);
ssize_t standin_read(int fd, void *buffer, size_t bytes);
ssize_t standin_write(int fd, const void *buffer, size_t bytes);
int standin_ioctl(int fd, unsigned long request, void *argument);

static int requests[2], replies[2];
static uint32_t state;
static void (*during_restore)(void);

/* Sends a message to this thread, acts on it as the driver would, and returns the CUresult. */
static uint32_t exchange(uint32_t opcode, uint32_t step, uint32_t timeout_ms)
{
    static const uint32_t after[] = {LOCKED, CHECKPOINTED, LOCKED, RUNNING};
    uint32_t message[516] = {opcode, step, timeout_ms};
    assert(write(requests[1], message, sizeof message) == sizeof message);
    assert(standin_poll(&(struct pollfd){requests[0], POLLIN, 0}, 1, -1) == 1);
    assert(standin_read(requests[0], message, sizeof message) == sizeof message);
    if (message[0] != GET_STATE) {
        if (state == CHECKPOINTED)
            during_restore();
        state = message[0] == ACTION ? after[message[1]] : CHECKPOINTED - state;
        standin_set_state(state);
    }
    uint32_t reply[2] = {0, state};
    assert(standin_write(replies[1], reply, sizeof reply) == sizeof reply);
    assert(read(replies[0], reply, sizeof reply) == sizeof reply);
    return reply[0];
}

static void become_service_thread(void)
{
    assert(pipe(requests) == 0 && pipe(replies) == 0);
    prctl(PR_SET_NAME, "cuda00000000001"); /* fd 0 is not the request pipe, so that is a channel */
    assert(exchange(GET_STATE, 0, 0) == 0 && status->guard.state == GUARD_ON);
}
