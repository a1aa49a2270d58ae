/* The driver's ioctls: counted on request, and repeated when the GPU is full. */
#include "helper.h"

#include <string.h>
#include <sys/ioctl.h>

#define NVIDIA_IOCTL 'F'
#define RM_ALLOC 0x2B
#define CLASS_VIDEO_MEMORY 0x40
#define STATUS_NO_MEMORY 0x51
#define RETRY_INTERVAL 50000000 /* ns */

/* These two layouts are driver 580's. ckpttui turns the waiting on for no other. */
struct allocation {
    uint32_t root, parent, object, class;
    struct video_memory *parameters;
    void *rights;
    uint32_t parameter_bytes, flags, status, padding;
};

struct video_memory {
    uint64_t before_size[8];
    uint64_t size;
    uint64_t after_size[7];
};

static bool is_allocation(unsigned long request)
{
    return _IOC_TYPE(request) == NVIDIA_IOCTL && _IOC_NR(request) == RM_ALLOC;
}

bool is_gpu_allocation(unsigned long request, const void *argument)
{
    const struct allocation *call = argument;
    return is_allocation(request) && _IOC_SIZE(request) == sizeof *call && call &&
           call->class == CLASS_VIDEO_MEMORY && call->parameters;
}

/* If libcuda saw this call fail, it would give the process up for good. */
int patient_allocation(int fd, unsigned long request, void *argument)
{
    struct allocation *call = argument;
    const struct allocation asked = *call;
    const struct video_memory wanted = *call->parameters;

    int result;
    while ((result = ioctl(fd, request, call)) == 0 && call->status == STATUS_NO_MEMORY) {
        status->waiting_bytes = wanted.size ? wanted.size : 1;
        pause_for(RETRY_INTERVAL);
        *call = asked;
        *call->parameters = wanted;
    }
    status->waiting_bytes = 0;
    return result;
}

/* A slot's key: a bit that marks it as used, the ioctl's type and number, then its class. */
void trace_ioctl(unsigned long request, const void *argument, uint64_t time)
{
    uint64_t key = 1ULL << 63 | (uint64_t)(request & 0xFFFF) << 32;
    if (is_allocation(request) && _IOC_SIZE(request) >= offsetof(struct allocation, parameters) &&
        argument)
        key |= ((const struct allocation *)argument)->class;

    /* The last slot takes whatever finds no other. */
    size_t slot = 0;
    while (slot < TRACE_SLOTS - 1 && status->trace[slot].key && status->trace[slot].key != key)
        slot++;
    status->trace[slot].key = slot < TRACE_SLOTS - 1 ? key : UINT64_MAX;
    status->trace[slot].calls++;
    status->trace[slot].time += time;
}
