/* Room on demand: under a sharer, a call that finds the card full waits until room has been made.
 *
 * calls.c lists the CUDA calls that are handled here. allocations.c has those that take memory,
 * and figures.c those that only read, which nvml.c answers for NVML too, both from offered.c.
 * sharer.c and restart.c talk to the sharer, and driver.c to libcuda. reserve.c keeps the room for
 * a checkpoint.
 */
#ifndef CKPTTUI_ROOM_H
#define CKPTTUI_ROOM_H

#include "../guard/guard.h"

#include "../core/nvidia.h"

/* driver.c */

#define LOCATION_DEVICE 1

#define DRIVER_FUNCTIONS(ROW)              \
    ROW(cuArrayDestroy)                    \
    ROW(cuCtxGetDevice)                    \
    ROW(cuDeviceGetMemPool)                \
    ROW(cuDeviceGetUuid_v2)                \
    ROW(cuDevicePrimaryCtxGetState)        \
    ROW(cuDeviceTotalMem_v2)               \
    ROW(cuMemCreate)                       \
    ROW(cuMemFreeAsync)                    \
    ROW(cuMemFreeAsync_ptsz)               \
    ROW(cuMemFree_v2)                      \
    ROW(cuMemGetInfo_v2)                   \
    ROW(cuMemPoolTrimTo)                   \
    ROW(cuMemRelease)                      \
    ROW(cuMipmappedArrayDestroy)           \
    ROW(cuStreamSynchronize)               \
    ROW(cuStreamSynchronize_ptsz)          \
    ROW(cuThreadExchangeStreamCaptureMode)

/* libcuda's own entry points. All but cuCtxGetDevice may be called only from inside the gate. */
extern struct driver {
    DRIVER_FUNCTIONS(FUNCTION_FIELD)
} driver;

struct device {
    uint64_t uuid[2];
    uint64_t total_bytes;
};

bool find_driver_functions(const struct libcuda *libcuda);
/* The device of the calling thread's context, or -1. */
int current_device(void);
/* NULL if it is not known. It can be found out only from inside the gate. */
const struct device *describe_device(int ordinal, bool is_inside_gate);
/* These count the ioctls with which the application has taken memory, and taken or freed it. */
extern _Atomic uint64_t memory_taken, memory_changes;

/* reserve.c */

/* The page has room for one request at a time. While a thread has it, no reserve is taken. */
extern _Atomic bool is_asking_for_room;
/* Every ioctl goes through this. An allocation that finds the GPU full gets the reserves. */
int send_beside_reserves(ioctl_function *send, int fd, unsigned long request, void *argument);
/* Any thread may call it. Returns whether there were any. */
bool give_up_reserves(void);
void reserve_between_messages(void);
void reserve_reset_in_child(void);

/* sharer.c */

/* Whether a running sharer looks after this process. */
bool is_shared(void);
/* In a process that started with the helper, waits until a running sharer has seen it. */
void await_sharer(void);
void expect_sharer(void);
/* What the sharer says of that GPU, or NULL if it says nothing. */
struct gpu_terms *terms_for(const struct device *device);
/* Returns once the sharer's figures take in this process's latest allocations, or will not. */
bool await_figures(void);
void sharer_reset_in_child(void);

struct request {
    enum request_kind kind;
    const struct device *device;
    uint64_t bytes;
    uint64_t began_at; /* 0 until it is first made */
    uint64_t attempts;
};

enum answer { GRANTED, DENIED, NO_SHARER };

/* Call this outside the gate. The room stays reserved until `end_request`. */
enum answer request_room(struct request *request);
void end_request(struct request *request);

/* restart.c */

/* `is_shared`, after a wait for a sharer that is being restarted. Call it outside the gate. */
bool await_restart(void);
void restart_reset_in_child(void);

/* allocations.c */

call_handler on_allocate, on_allocate_rows, on_create_memory, on_allocate_from_pool;
call_handler on_create_array, on_create_3d_array, on_create_mipmapped_array;
call_handler on_retain_context, on_create_context;

/* figures.c */

call_handler on_get_memory_figures, on_get_attribute;
call_handler on_get_device, on_get_name, on_get_bus_id, on_get_total_memory, on_get_uuid;
call_handler on_get_default_pool, on_get_pool_attribute;
/* offered.c */

uint64_t within_cap(uint64_t bytes);
/* The sharer's latest figures for that GPU, or NULL if the process is to be told the driver's. */
const struct gpu_terms *figures_for(const struct device *device);
/* Turns the driver's figures into those that the process is told. */
void apply_figures(const struct gpu_terms *terms, uint64_t *free, uint64_t *total);

/* nvml.c */

/* Call it outside the gate, before the program is likely to look NVML's functions up. */
void answer_nvml_if_shared(void);

/* calls.c */

extern const struct named_handler room_handlers[];

#endif
