/* Parking gives a process's large allocations back to the driver, and keeps its context.
 *
 * libcuda is never told, so addresses, graphs and handles stay valid. The files are declared below
 * from the lowest layer up, and each calls only those before it.
 */
#ifndef CKPTTUI_PARK_H
#define CKPTTUI_PARK_H

#include "../guard/guard.h"

#include "../core/nvidia.h"

#define PAGE_BYTES HUGE_PAGE
#define SMALLEST_PARKED (8 * MIB)

/* Four 64-bit sums of the keyed hash NH. docs/parking.md states the bound that they give. */
struct digest {
    uint64_t sums[4];
    uint64_t has_data; /* 0 only if every byte of the page is 0 */
};

/* A page of zeros is kept nowhere. */
struct page {
    struct digest digest; /* of the page on the GPU, when it was last looked at */
    char *copy;           /* its place in host memory, or NULL */
    struct host_chunk *chunk;
    uint32_t slot;                /* its place in the file, counted from 1, or 0 */
    bool is_in_ram, is_on_disk;   /* that place holds the bytes that have this digest */
    bool is_parked;
    bool was_chosen; /* by the latest park, so the next is likely to want it too */
};

/* The part of an allocation that moves by itself. It is one object of the driver's. */
struct slice {
    struct allocation *allocation;
    uint32_t handle;
    uint64_t offset, bytes;
    uint64_t address;                 /* where it was when it was last digested */
    _Atomic bool is_parked;           /* its bytes are only in the host copy */
    bool lacks_memory, lacks_mapping; /* the ioctls that have been undone */
    size_t cost;                      /* of moving it out and in again */
};

struct mapping {
    uint64_t base, length; /* the length is 0 if there is no mapping */
    struct uvm_gpu gpu;
    int fd, control_fd;
};

/* What libcuda takes for one object. Unless it is sliced, it has a single slice. */
struct allocation {
    struct allocation *next;
    int fd;
    struct rm_allocation call;
    struct video_memory parameters; /* as they were before the call */
    struct mapping mapping, second_mapping;
    struct slice *slices; /* the first has libcuda's handle */
    size_t slice_count;
    uint64_t applications_handle; /* from cuMemCreate, if it is sliced */
    bool was_mapped;
    _Atomic bool is_freed;
    bool is_checkpointed; /* a checkpoint has freed it, so a restore will make it again */
    bool is_left_alone;   /* it is used in a way that repeating two ioctls would not bring back */
    bool is_exported;
    bool seems_unused;  /* by the application: it is the driver's own, or a pool's spare */
    struct page *pages; /* NULL until it has been digested */
};

struct slice_list {
    struct slice **items;
    size_t count;
};

static inline struct slice_list part_of(struct slice_list list, size_t from, size_t to)
{
    return (struct slice_list){list.items + from, to - from};
}

static inline size_t pages_in(uint64_t bytes)
{
    return (bytes + PAGE_BYTES - 1) / PAGE_BYTES;
}

static inline struct page *first_page(const struct slice *slice)
{
    return slice->allocation->pages + slice->offset / PAGE_BYTES;
}

static inline uint64_t address_of(const struct slice *slice, const struct page *page)
{
    return slice->address + (uint64_t)(page - first_page(slice)) * PAGE_BYTES;
}

#define FOR_EACH_SLICE(each, allocation)          \
    for (struct slice *each = (allocation)->slices; \
         each < (allocation)->slices + (allocation)->slice_count; each++)
#define FOR_EACH_PAGE(each, slice)              \
    for (struct page *each = first_page(slice); \
         each < first_page(slice) + pages_in((slice)->bytes); each++)

/* A pool may give memory back during any of the helper's own waits for the GPU. */
static inline bool has_gone(const struct slice *slice)
{
    const struct allocation *allocation = slice->allocation;
    return !allocation->is_checkpointed && (allocation->is_freed || !allocation->mapping.length);
}

/* problems.c */

struct problem {
    enum park_result result;
    char text[PROBLEM_BYTES];
};

/* The first one of the task that the worker is running. */
extern struct problem problem;
/* The trial's bytes are not the process's, so they are neither limited nor counted. */
extern bool is_in_trial;
/* Records a problem. Always returns false. */
__attribute__((format(printf, 2, 3))) bool fail(enum park_result result, const char *format, ...);

/* records.c: what the helper knows of each large allocation. */

void lock_records(void);
/* `has_changed` brings the status page up to date. */
void unlock_records(bool has_changed);
/* These need the lock. */
struct allocation *find_allocation(uint32_t root, uint32_t handle);
/* The sliced allocation that a restore is making again with this call, or NULL. */
const struct allocation *find_checkpointed(const struct rm_allocation *call);
void add_allocation(struct allocation *allocation);
/* Takes note of an ioctl that has been sent. Returns whether a record may have changed. */
bool note_call(int fd, unsigned long request, const void *argument);

/* Calls `visit` for each allocation that exists, under the lock. */
void each_allocation(void (*visit)(struct allocation *, void *), void *argument);
/* Until `end_checkpoint`, an allocation that is freed counts as checkpointed. */
void begin_checkpoint(void);
void end_checkpoint(void);
/* After a checkpoint, and while the guard is off. */
void forget_allocations(void);
/* After a restore. An allocation that still has a parked slice is remembered. */
void forget_checkpointed(void);
/* Only the worker lists, one list at a time. Listing parked slices needs no new memory. */
bool list_slices(bool (*is_wanted)(const struct slice *), struct slice_list *list);
void end_listing(void);
bool is_parkable(const struct slice *slice);
bool is_parked(const struct slice *slice);
void records_reset_in_child(void);

/* slices.c: the ioctls that make, map and free an allocation's slices. */

void send_own_ioctls_to(ioctl_function *send);
/* Lays the slices out, with no ioctl. With `slice_bytes` of 0 there is one. */
bool divide(struct allocation *allocation, uint64_t slice_bytes);
/* These three take the place of libcuda's own call. The first two return the driver's status. */
uint32_t allocate_slices(struct allocation *allocation, struct video_memory *answer);
uint32_t map_slices(const struct allocation *allocation, int fd, const struct uvm_map *call);
void free_slices(struct allocation *allocation);
bool unmap_slice(struct slice *slice);
/* Call this once it is unmapped. */
bool free_slice(struct slice *slice);
/* Returns 0, or the driver's status. It may be repeated after a failure. */
uint32_t redo_slice(struct slice *slice);
/* A checkpoint reads every address, so one small allocation stands in for all that is parked. */
bool map_placeholder(uint64_t bytes);
/* `is_gone` says that a checkpoint has taken it. */
void remove_placeholder(bool is_gone);

/* interception.c */

/* Any thread sends libcuda's ioctls through this. */
int send_and_record(ioctl_function *send, int fd, unsigned long request, void *argument);
/* Until `end_slicing`, this thread's allocation of that size is made as slices. */
void begin_slicing(uint64_t bytes, uint64_t slice_bytes);
void end_slicing(uint64_t applications_handle);
void interception_reset_in_child(void);

/* gpu.c. The worker uses these, between `gpu_enter` and `gpu_leave`. */

struct page_move {
    uint64_t to, from; /* with `from` 0, the page is filled with zeros */
};

#define MOST_PAGES_A_LAUNCH 4096

bool find_parking_functions(const struct libcuda *libcuda);
/* Makes that GPU's primary context current. NULL means the device of the last call. */
bool gpu_enter(const uint8_t *uuid, bool *is_new_context);
void gpu_leave(void);
/* For any thread inside the gate: the UUID of its GPU, if it is in that GPU's primary context. */
bool gpu_of_this_thread(uint8_t *uuid);
/* Any thread inside the gate may ask these two about the GPU that was last entered. */
bool gpu_is_last_entered(const uint8_t *uuid);
uint64_t gpu_slice_bytes(void);
bool gpu_await_idle(uint64_t deadline);
/* Has the pools give back now what they would otherwise give back in the middle of a park. */
bool gpu_settle_pools(void);
bool gpu_load_kernels(void);
/* Whether the application uses some of these addresses, in that context. */
bool gpu_is_applications(uint64_t base, uint64_t length);
/* What cuMemCreate returned for the memory at this address, or 0. */
uint64_t gpu_applications_handle(uint64_t address);
/* If the driver does not say, this is UINT64_MAX, and an allocation has to find out. */
uint64_t gpu_free_bytes(void);
/* Digests the page at each `to`. There are at most MOST_PAGES_A_LAUNCH. */
bool gpu_digest(const struct page_move *pages, size_t count, struct digest *digests);
/* Starts the copies of one slice. `gpu_finish` waits until all have been made. */
bool gpu_start_moves(const struct page_move *moves, size_t count, bool to_gpu);
/* The same, by a kernel, which can also write zeros. It leaves the copy engine free. */
bool gpu_launch_moves(const struct page_move *moves, size_t count);
bool gpu_finish(void);
bool gpu_pin(void *memory, size_t bytes);
bool gpu_unpin(void *memory);
bool gpu_allocate(uint64_t *address, size_t bytes);
bool gpu_free(uint64_t address);
bool gpu_write(uint64_t to, const void *from, size_t bytes);
bool gpu_read(void *to, uint64_t from, size_t bytes);
void gpu_reset_in_child(void);

/* ptx.c */

extern const char parking_kernels[];
#define KERNEL_THREADS 256
#define BLOCKS_PER_PAGE 8
#define KEY_BYTES (PAGE_BYTES + 64)

/* spill.c: the file for the pages that host memory has no room for. */

struct page_io {
    struct page *page;
    char *buffer;
};

void spill_open(int fd);
/* The new file holds the same bytes as the old one, if there is one. */
void spill_replace(int fd);
bool spill_is_open(void);
void spill_close_if_empty(void);
bool spill_write(const struct page_io *pages, size_t count);
bool spill_read(const struct page_io *pages, size_t count);
void spill_discard(struct page *page);
void spill_reset_in_child(void);

/* host_copy.c: the pinned host memory that holds the copied pages. */

#define MOST_TRANSIT_PAGES 16

size_t host_copy_free_pages(void);
/* Tells ckpttui that `count` more pages will be asked for. */
void host_copy_expect(size_t count);
/* False if that would pass ckpttui's limit, or the kernel gives no more. */
bool host_copy_take(struct page *page);
void host_copy_return(struct page *page);
/* The pages through which the file is written and read. They stay for as long as the file does. */
char *host_copy_transit(size_t *pages);
/* Gives memory back until `keep` bytes are left. A parked page goes only if the file has it. With
 * `may_write` it is written there, for as long as the process has no work. */
void host_copy_shrink(uint64_t keep, bool may_write);
/* Writes about that much to the file, as a shrink would, but gives nothing back. */
void host_copy_write(uint64_t bytes);
/* Tells ckpttui what a shrink could give back, without a write and with one. */
void host_copy_publish(void);
/* A checkpoint takes the pins away. Call this before the GPU is to reach a page's copy. */
bool host_copy_pin(const struct page *page);
/* `has_context` is false if the pins have gone with their context. */
bool host_copy_unpin(bool has_context);
bool host_copy_is_pinned(void);
void host_copy_reset_in_child(void);

/* survey.c: which pages have data, and where that is. */

typedef void digest_user(struct slice *slice, struct page *page, const struct digest *digest);

bool digest_all(struct slice_list list, digest_user *use);
void discard_pages(struct allocation *allocation);
/* Digests every page, and works out what has changed and what each slice would cost. */
bool survey(struct slice_list list);
bool has_data_outside_ram(const struct page *page);
/* The pages that have data and no place in host memory. */
size_t pages_without_copy(struct slice_list list);
/* The pages whose data is not in host memory. */
size_t pages_to_copy(struct slice_list list);
size_t pages_with_data(struct slice_list list);
size_t pages_of_zeros(struct slice_list list);
bool is_mostly_zeros(struct slice_list list);

/* choice.c: chooses which slices a park moves. */

/* Parks a few slices that were zeros and still are, and takes them off the list and the bytes. */
bool park_first_zeros(struct slice_list *list, uint64_t *bytes);
/* The cheapest slices of a surveyed list that free that many bytes. */
struct slice_list choose(struct slice_list list, uint64_t bytes);

/* batches.c: sends pages across the link, and through the file. */

#define MOST_PAGES_A_BATCH 256

struct pace {
    bool to_gpu, by_kernel;
    size_t pages_a_batch, pages_under_way;
    uint64_t began_at;
};

/* Pages of one slice that pass through the transit pages, to or from the file. */
struct file_batch {
    struct page_io pages[MOST_TRANSIT_PAGES];
    size_t count;
};

bool start_batch(struct pace *pace, const struct page_move *moves, size_t count);
bool finish_batch(struct pace *pace);
/* This moves the batch once it is full. */
bool add_to_file_batch(struct file_batch *batch, const struct slice *slice, struct page *page,
                       struct pace *pace);
bool move_file_batch(struct file_batch *batch, const struct slice *slice, struct pace *pace);

/* copy_out.c and bring_back.c. At every moment, a slice is either whole on the GPU, or parked and
 * whole in the host copy. */

#define RETRY_INTERVAL (MILLISECOND / 5)

/* Brings the host copy up to date. With `then_park`, it gives each slice back as well. */
bool copy_out(struct slice_list list, bool then_park);
/* Waits for room until nothing has come back for `timeout`. */
bool bring_back(struct slice_list list, uint64_t timeout, bool by_kernel);

/* joining.c */

/* Makes a sliced allocation one object again. Its data waits in the host copy meanwhile. */
bool make_whole(struct allocation *allocation);

/* proof.c */

/* With `sliced`, the scratch memory is made as slices, and is made whole again. */
bool prove_round_trip(bool sliced);

/* worker.c: the thread that makes the helper's CUDA calls. */

/* Runs the task there, waits for it, and returns its problem. */
struct problem run_on_worker(void (*task)(void *), void *argument);
/* For a task. A copy is of no use in another context, so this discards one that it finds. */
bool enter_context(const uint8_t *uuid);
bool discard_pages_where(bool (*is_wanted)(const struct slice *));
bool has_pages(const struct slice *slice);
/* For a task: makes whichever trials are still to be made. False if no park can succeed. */
bool pass_trials(void);
/* Whether slices are wanted, and have passed their trial. */
bool slices_work(void);
bool is_trial_due(void);
void worker_reset_in_child(void);

/* captures.c */

extern _Atomic int graph_captures;
call_handler on_begin_capture, on_end_capture;

/* slicing.c: decides which allocations are sliced, and makes them whole in time. */

/* Call this outside the gate, before an allocation of that size. False if none was due. */
bool make_due_trials(const struct call *call, uint64_t bytes);
/* Call this inside the gate, in place of `make_call`. Its first argument receives the result. */
int make_sliced(const struct call *call, uint64_t bytes, bool gives_handle);
/* Whether an allocation of that size should be made as slices, or come back as slices. */
bool wants_slices(uint64_t bytes);
extern const struct named_handler park_handlers[];

/* commands.c. The service thread calls these. */

void park_run(enum command command, uint64_t argument);
/* Each returns false if the step must not be taken. */
bool park_before_lock(void);
bool park_before_checkpoint(void);
void park_between_messages(void);
void park_reset_in_child(void);

#endif
