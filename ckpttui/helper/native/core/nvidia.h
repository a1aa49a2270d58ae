/* The ioctls with which libcuda takes, maps and frees GPU memory, as drivers 570 to 595 have them.
 * A call of another size is left alone. */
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

/* These requests are plain numbers, with no type and no size. */
#define UVM_MAP 33
#define UVM_FREE_RANGE 34
#define UVM_UNMAP 66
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
    uint64_t size;
    uint64_t after_size[7];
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

/* UVM_FREE_RANGE begins with the same two fields. */
struct uvm_unmap {
    uint64_t base, length;
    uint8_t uuid[16];
    uint32_t status, padding;
};

static inline bool is_rm_call(unsigned long request, unsigned number)
{
    return _IOC_TYPE(request) == RM_IOCTL && _IOC_NR(request) == number;
}

static inline bool is_gpu_allocation(unsigned long request, const void *argument)
{
    const struct rm_allocation *call = argument;
    return is_rm_call(request, RM_ALLOC) && _IOC_SIZE(request) == sizeof *call && call &&
           call->class == CLASS_VIDEO_MEMORY && call->parameters;
}

#endif
