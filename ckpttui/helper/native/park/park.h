/* Parking gives a process's large allocations back to the driver, and keeps its context.
 *
 * records.c records the ioctls that made each allocation, and can undo and repeat them. libcuda
 * is never told, so addresses, graphs and handles stay valid. gpu.c digests and copies pages,
 * host_copy.c keeps the pinned memory, and transfer.c moves allocations out and in with those
 * three. proof.c tries all that on a scratch allocation, and commands.c carries out what ckpttui
 * asks for. hazards.c watches the CUDA calls that rule a park out.
 */
#ifndef CKPTTUI_PARK_H
#define CKPTTUI_PARK_H

#include "../core/nvidia.h"
#include "../guard/guard.h"

#define PAGE_BYTES HUGE_PAGE
#define SMALLEST_PARKED (8 * MIB)

/* Four 64-bit sums of the keyed hash NH. docs/parking.md states the bound that they give. */
struct digest {
    uint64_t sums[4];
    uint64_t has_data; /* 0 only if every byte of the page is 0 */
};

struct page {
    struct digest digest; /* of the page on the GPU, when it was last looked at */
    char *copy;           /* NULL for a page of zeros, and until it is first copied */
    bool is_copied;       /* `copy` holds the bytes that have this digest */
};

struct mapping {
    uint64_t base, length; /* the length is 0 if there is no mapping */
    struct uvm_gpu gpu;
    int fd, control_fd;
};

struct allocation {
    struct allocation *next;
    int fd;
    struct rm_allocation call;
    struct video_memory parameters; /* as they were before the call */
    struct mapping mapping, second_mapping;
    bool is_freed;       /* by libcuda */
    bool is_left_alone;  /* it is the driver's own, or is used in a way that is not understood */
    bool is_parked;      /* its bytes are only in the host copy */
    bool lacks_memory, lacks_mapping; /* the ioctls that have been undone */
    struct page *pages;  /* NULL until it has been digested */
    size_t cost;         /* the pages that parking it would move, out and in */
};

struct allocation_list {
    struct allocation **items;
    size_t count;
};

static inline size_t page_count(const struct allocation *allocation)
{
    return (allocation->parameters.size + PAGE_BYTES - 1) / PAGE_BYTES;
}

/* problems.c */

/* Records the first problem of a command in the status page. Always returns false. */
__attribute__((format(printf, 2, 3))) bool fail(enum park_result result, const char *format, ...);

/* records.c */

/* Any thread sends libcuda's ioctls through this. */
int send_and_record(ioctl_function *send, int fd, unsigned long request, void *argument);
/* After a checkpoint, and while the guard is off. */
void forget_allocations(void);
void send_own_ioctls_to(ioctl_function *send);
/* The list stays valid until `end_listing`. Its `items` are NULL if memory is short. */
struct allocation_list list_allocations(bool (*is_wanted)(const struct allocation *));
void end_listing(struct allocation_list list);
bool is_parkable(const struct allocation *allocation);
bool undo_allocation(struct allocation *allocation);
/* Returns 0, or the driver's status. It may be repeated after a failure. */
uint32_t redo_allocation(struct allocation *allocation);
void allocations_reset_in_child(void);

/* gpu.c. One thread at a time uses these, between `gpu_enter` and `gpu_leave`. */

struct page_move {
    uint64_t to, from; /* with `from` 0, the page is filled with zeros */
};

bool find_parking_functions(const struct libcuda *libcuda);
/* Makes that GPU's primary context current. NULL means the GPU of the last call. */
bool gpu_enter(const uint8_t *uuid, bool *is_new_context);
void gpu_leave(void);
bool gpu_load_kernels(void);
/* Whether the application made the allocation, in that context. */
bool gpu_is_applications(const struct allocation *allocation);
bool gpu_has_free(uint64_t bytes);
/* Digests the page at each `to`. */
bool gpu_digest(const struct page_move *pages, size_t count, struct digest *digests);
/* Starts the moves of one allocation. `gpu_finish` waits until all have been made. */
bool gpu_start_moves(const struct page_move *moves, size_t count);
bool gpu_finish(void);
/* This leaves the zeros for later. */
bool gpu_await_copies(void);
bool gpu_pin(void *memory, size_t bytes);
bool gpu_unpin(void *memory);
bool gpu_allocate(uint64_t *address, size_t bytes);
bool gpu_free(uint64_t address);
bool gpu_copy_now(uint64_t to, uint64_t from, size_t bytes);
void gpu_reset_in_child(void);

/* ptx.c */

extern const char parking_kernels[];
#define KERNEL_THREADS 256
#define BLOCKS_PER_PAGE 8
#define KEY_BYTES (PAGE_BYTES + 64)

/* host_copy.c */

/* Whether `count` more pages stay within the limit that ckpttui has set. */
bool host_copy_may_hold(size_t count);
/* `expected` is how many more pages will be asked for, this one included. */
char *host_copy_take_page(size_t expected);
void host_copy_return_page(char *page);
/* Pages that are taken one after another then lie side by side, as far as possible. */
void host_copy_sort_free_pages(void);
/* `is_pinned` is false if the context that pinned it has gone. */
void host_copy_drop(bool is_pinned);
void host_copy_reset_in_child(void);

/* transfer.c */

void discard_pages(struct allocation *allocation);
/* Digests every page, and works out what has changed and what each allocation would cost. */
bool survey(struct allocation_list list);
/* Brings the host copy up to date. With `then_park`, it gives each allocation back as well. */
bool copy_out(struct allocation_list list, bool then_park);
/* Waits for room until nothing has come back for `timeout`. */
bool bring_back(struct allocation_list list, uint64_t timeout);

/* proof.c */

bool prove_round_trip(void);

/* hazards.c */

extern const struct named_handler park_handlers[];
extern _Atomic int graph_captures;

/* commands.c. The service thread calls these. */

void park_run(enum command command, uint64_t argument);
/* A checkpoint needs the host memory, so the copy is given back before any lock but a park's. */
void park_before_lock(void);
void park_reset_in_child(void);

#endif
