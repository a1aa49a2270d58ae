/* Counts the driver's ioctls on request, and repeats an allocation that finds the GPU full. */
#include "helper.h"

#define RETRY_INTERVAL (50 * MILLISECOND)

/* If libcuda saw this call fail, it would give the process up for good. */
int allocate_when_there_is_room(ioctl_function *send, int fd, unsigned long request, void *argument)
{
    struct rm_allocation *call = argument;
    const struct rm_allocation asked = *call;
    const struct video_memory wanted = *call->parameters;

    int result;
    while ((result = send(fd, request, call)) == 0 && call->status == STATUS_NO_MEMORY) {
        status->waiting_bytes = wanted.size ? wanted.size : 1;
        pause_for(RETRY_INTERVAL);
        *call = asked;
        *call->parameters = wanted;
    }
    status->waiting_bytes = 0;
    return result;
}

/* A slot's key holds a bit that marks it as used, the ioctl's type and number, and its class. */
void trace_ioctl(unsigned long request, const void *argument, uint64_t time)
{
    uint64_t key = 1ULL << 63 | (uint64_t)(request & 0xFFFF) << 32;
    if (is_rm_call(request, RM_ALLOC) && argument &&
        _IOC_SIZE(request) >= offsetof(struct rm_allocation, parameters))
        key |= ((const struct rm_allocation *)argument)->class;

    /* The last slot takes whatever finds no other. */
    size_t slot = 0;
    while (slot < TRACE_SLOTS - 1 && status->trace[slot].key && status->trace[slot].key != key)
        slot++;
    status->trace[slot].key = slot < TRACE_SLOTS - 1 ? key : UINT64_MAX;
    status->trace[slot].calls++;
    status->trace[slot].time += time;
}
