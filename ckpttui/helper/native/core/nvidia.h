/* The ioctls with which libcuda takes, maps and frees GPU memory, as drivers 570 to 620 have them.
 * A call of another size is left alone, and the trial before a first park then fails. */
#ifndef CKPTTUI_NVIDIA_H
#define CKPTTUI_NVIDIA_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/ioctl.h>

#define RM_IOCTL 'F'
#define RM_FREE 0x29
#define RM_CONTROL 0x2A
#define RM_ALLOC 0x2B
#define CLASS_VIDEO_MEMORY 0x40
#define STATUS_NO_MEMORY 0x51
/* libcuda offers every cuMemAlloc to other devices, for GPUDirect, and withdraws it at the free. */
#define CONTROL_OFFER 0x503C0104
#define CONTROL_WITHDRAW 0x503C0105

/* These requests are plain numbers, with no type and no size. */
#define UVM_MAP 33
#define UVM_FREE_RANGE 34
#define UVM_UNMAP 66
#define UVM_MAKE_RANGE 73
#define UVM_MOST_GPUS 256
#define UVM_READ_ONLY 3

typedef int ioctl_function(int fd, unsigned long request, void *argument);

struct rm_allocation {
    uint32_t root, parent, object, class;
    struct video_memory *parameters;
    void *rights;
    uint32_t parameter_bytes, flags, status, padding;
};

struct video_memory {
    uint64_t before_size[8];
    uint64_t size, alignment, offset, limit;
    uint64_t after_limit[4];
};

struct rm_free {
    uint32_t root, parent, object, status;
};

struct rm_control {
    uint32_t root, object, command, flags;
    const uint32_t *parameters;
    uint32_t parameter_bytes, status;
};

struct uvm_gpu {
    uint8_t uuid[16];
    uint32_t access, other_attributes[4];
};

struct uvm_map {
    uint64_t base, length, offset;
    struct uvm_gpu gpus[UVM_MOST_GPUS];
    uint64_t gpu_count;
    int32_t control_fd;
    uint32_t root, object, status;
};

/* UVM_MAKE_RANGE and UVM_UNMAP begin like this. Of UVM_FREE_RANGE, only the base can be relied on.
 */
struct uvm_range {
    uint64_t base, length;
};

struct uvm_unmap {
    uint64_t base, length;
    uint8_t uuid[16];
    uint32_t status, padding;
};

#define RM_ALLOC_REQUEST _IOWR(RM_IOCTL, RM_ALLOC, struct rm_allocation)
#define RM_FREE_REQUEST _IOWR(RM_IOCTL, RM_FREE, struct rm_free)
#define RM_CONTROL_REQUEST _IOWR(RM_IOCTL, RM_CONTROL, struct rm_control)

static inline bool is_rm_call(unsigned long request, unsigned number)
{
    return _IOC_TYPE(request) == RM_IOCTL && _IOC_NR(request) == number;
}

static inline bool is_gpu_allocation(unsigned long request, const void *argument)
{
    const struct rm_allocation *call = argument;
    return request == RM_ALLOC_REQUEST && call && call->class == CLASS_VIDEO_MEMORY &&
           call->parameters;
}

#endif
