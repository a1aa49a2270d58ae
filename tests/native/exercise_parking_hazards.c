/* Meets the helper with each thing that must stop a park, or keep an allocation out of one. */
#include "parkable_gpu.h"

#define CONTROL _IOWR(RM_IOCTL, RM_CONTROL, struct rm_control)
#define OTHER_RM_CALL _IOWR(RM_IOCTL, 0x34, uint32_t[7])

extern void **standin_slot_cuCtxSynchronize, **standin_slot_cuStreamSynchronize;
extern void **standin_slot_cuLaunchKernel, **standin_slot_cuCtxGetId;
extern void **standin_slot_cuMemHostGetDevicePointer_v2, **standin_slot_cuPointerGetAttribute;

typedef int launcher(long, long, long, long, long, long, long, long, long, long, long);
static launcher *working_launch;
static bool kernels_do_nothing;
static uint64_t context_id = 1, owning_context, host_address_shift;

static int launch(long a, long b, long c, long d, long e, long f, long g, long h, long i, long j,
                  long k)
{
    return kernels_do_nothing ? CUDA_SUCCESS : working_launch(a, b, c, d, e, f, g, h, i, j, k);
}

static int get_context_id(void *context, uint64_t *id)
{
    *id = context_id;
    return CUDA_SUCCESS;
}

static int get_owner(uint64_t *owner)
{
    *owner = owning_context;
    return CUDA_SUCCESS;
}

static int get_device_pointer(uint64_t *for_kernels, uint64_t address)
{
    *for_kernels = address + host_address_shift;
    return CUDA_SUCCESS;
}

static struct block *allocate(void)
{
    void *address;
    assert(cuMemAlloc_v2(&address, BLOCK) == 0);
    return block_at((uintptr_t)address);
}

static void assert_refused(enum park_result result, const char *why)
{
    assert(park(TOTAL) == result && strstr(status->park_problem, why));
    assert(!status->park.parked_bytes);
    check_data();
}

static void assert_parks(uint64_t bytes)
{
    assert(park(TOTAL) == PARK_DONE && status->park.parked_bytes == bytes);
    assert(run(COMMAND_UNPARK, 0) == PARK_DONE);
    check_data();
}

static void drop_copy(void)
{
    assert(run(COMMAND_DROP_COPY, 0) == PARK_DONE && !status->park.copy_bytes && !pinned_count);
}

/* The helper records the call, and the kernel module does not act on it. */
static int accept_unseen(int fd, unsigned long request, void *argument)
{
    return 0;
}

static void record(unsigned long request, void *argument)
{
    send_and_record(accept_unseen, -1, request, argument);
}

enum odd_use {
    SECOND_MAPPING, OFFSET, READ_ONLY, TWO_GPUS, ANOTHER_GPU, FAILED_MAPPING, SHORT_MAPPING,
    PARTIAL_UNMAP, CONTROL_OF_IT, CONTROL_NAMING_IT, OTHER_ALLOCATION, OTHER_CALL, ODD_USES
};

static void use_oddly(const struct block *block, enum odd_use use)
{
    uint32_t handle = handle_of(block);
    struct uvm_map map = mapping_of(block);
    map.base += use == SECOND_MAPPING ? 1ULL << 50 : 0;
    map.offset = use == OFFSET ? PAGE_BYTES : 0;
    map.gpus[0].access = use == READ_ONLY ? UVM_READ_ONLY : 0;
    map.gpu_count += use == TWO_GPUS;
    map.gpus[0].uuid[0] += use == ANOTHER_GPU;
    map.status = use == FAILED_MAPPING;
    if (use == SHORT_MAPPING) {
        record(UVM_UNMAP, &(struct uvm_unmap){map.base, map.length});
        map.length -= PAGE_BYTES;
    }
    if (use == PARTIAL_UNMAP)
        record(UVM_UNMAP, &(struct uvm_unmap){map.base, PAGE_BYTES});
    if (use <= PARTIAL_UNMAP)
        record(UVM_MAP, &map);
    else if (use == CONTROL_OF_IT)
        record(CONTROL, &(struct rm_control){ROOT, handle, 0x419999});
    else if (use == CONTROL_NAMING_IT)
        record(CONTROL, &(struct rm_control){ROOT, DEVICE, 0x809999, 0, &handle, sizeof handle});
    else if (use == OTHER_ALLOCATION) /* a fabric's memory, which names it at byte 40 */
        record(RM_ALLOC_REQUEST,
               &(struct rm_allocation){ROOT, DEVICE, 99, 0xF8, (void *)(uint64_t[6]){[5] = handle},
                                       NULL, 0});
    else
        record(OTHER_RM_CALL, (uint32_t[7]){1, 2, 3, ROOT, handle});
}

static void allocations_that_are_left_alone(void)
{
    for (enum odd_use use = 0; use < ODD_USES; use++) {
        struct block *block = allocate();
        assert(status->park.parkable_bytes == 2 * BLOCK);
        use_oddly(block, use);
        assert(status->park.parkable_bytes == BLOCK);
        assert(cuMemFree_v2(block->address) == 0);
    }
    struct block *block = allocate();
    block->is_drivers = true;
    assert_parks(BLOCK);
    assert(cuMemFree_v2(block->address) == 0);

    /* Its list of rights could not be given again. */
    struct uvm_map map = {1ULL << 50, BLOCK, .gpu_count = 1, -1, ROOT, 77};
    struct video_memory parameters = {.size = BLOCK};
    record(_IOWR(RM_IOCTL, RM_ALLOC, struct rm_allocation),
           &(struct rm_allocation){ROOT, DEVICE, 77, CLASS_VIDEO_MEMORY, &parameters, &map});
    record(UVM_MAP, &map);
    assert(status->park.parkable_bytes == BLOCK);
}

static void before_the_first_park(void)
{
    /* Only a park's own lock waits for calls that began before the guard was on. */
    assert(exchange(ACTION, LOCK, MINUTE_MS) == 0);
    assert(run(COMMAND_PARK, TOTAL) == PARK_NOT_NOW &&
           strstr(status->park_problem, "did not hold"));

    int64_t taken = free_bytes - (LEAST_FREE + BLOCK - PAGE_BYTES);
    free_bytes -= taken;
    assert_refused(PARK_NOT_NOW, "too little free for a first park");
    free_bytes += taken;

    kernels_do_nothing = true;
    assert_refused(PARK_IMPOSSIBLE, "in a trial");
    kernels_do_nothing = false;
    assert(!status->park.is_proven);
}

static void without_a_closed_gate(void)
{
    assert(run(COMMAND_PARK, TOTAL) == PARK_NOT_NOW && !status->park.parked_bytes);

    /* The park is called off between the unlock and its beginning. */
    assert(exchange(ACTION, LOCK, MINUTE_MS) == 0);
    status->command = COMMAND_PARK;
    assert(exchange(ACTION, UNLOCK, 0) == 0 && status->guard.gate == PHASE_PARKED);
    status->command = COMMAND_NONE;
    assert(exchange(GET_STATE, 0, 0) == 0 && status->guard.gate == PHASE_OPEN);
}

static void with_a_second_allocation(void)
{
    struct block *block = allocate();
    struct uvm_map map = mapping_of(block);
    record(UVM_UNMAP, &(struct uvm_unmap){map.base, map.length});
    map.gpus[0].uuid[0]++;
    record(UVM_MAP, &map);
    assert_refused(PARK_IMPOSSIBLE, "several GPUs");
    assert(cuMemFree_v2(block->address) == 0);

    /* The new one has only zeros, so it is parked first, and has to come back. */
    block = allocate();
    memset(block->address, 0, BLOCK);
    unmap_that_fails = (uintptr_t)data;
    assert_refused(PARK_IMPOSSIBLE, "did not unmap");
    unmap_that_fails = 0;
    assert(object_with(handle_of(block)) && !block->address[0] &&
           cuMemFree_v2(block->address) == 0);
}

/* cuMemUnmap frees the range, and the memory stays. */
static void after_a_range_is_freed_and_mapped_again(void)
{
    struct block *block = allocate();
    struct uvm_map map = mapping_of(block);
    record(UVM_FREE_RANGE, (uint64_t[2]){map.base});
    assert(status->park.parkable_bytes == BLOCK);
    record(UVM_MAP, &map);
    assert(status->park.parkable_bytes == 2 * BLOCK && cuMemFree_v2(block->address) == 0);
}

static unsigned synchronisations_before_trim;

static int trim_and_synchronize(void)
{
    for (struct block *each = blocks; each < blocks + COUNT(blocks); each++)
        if (each->is_spare && !synchronisations_before_trim--)
            free_block(each);
    return CUDA_SUCCESS;
}

/* A pool may give memory back at any of the helper's own synchronisations, even once it is parked.
 */
static void with_a_pool_that_trims(void)
{
    *standin_slot_cuCtxSynchronize = *standin_slot_cuStreamSynchronize = trim_and_synchronize;
    for (unsigned before = 0; before < 12; before++) {
        void *address;
        assert(cuMemAllocAsync(&address, BLOCK, NULL) == 0);
        struct block *block = block_at((uintptr_t)address);
        block->is_spare = true;
        synchronisations_before_trim = before;
        write_data();
        assert(park(TOTAL) == PARK_DONE && run(COMMAND_UNPARK, 0) == PARK_DONE);
        check_data();
        assert(!block->bytes || cuMemFree_v2(address) == 0);
    }
}

static void waiting_leaves_room_for_a_checkpoint(void)
{
    assert(park(TOTAL) == PARK_DONE);
    int64_t taken = free_bytes - (LEAST_FREE + BLOCK - PAGE_BYTES);
    free_bytes -= taken;
    assert(run(COMMAND_UNPARK, MILLISECOND) == PARK_NO_ROOM);
    free_bytes += PAGE_BYTES;
    assert(run(COMMAND_UNPARK, MILLISECOND) == PARK_DONE);
    free_bytes += taken - PAGE_BYTES;
}

static void *give_work(void *unused)
{
    prctl(PR_SET_NAME, "application");
    assert(cuStreamEndCapture() == 0);
    return unused;
}

static void a_copy_ahead_gives_way_to_work(void)
{
    pthread_t thread;
    drop_copy();
    assert(exchange(ACTION, LOCK, MINUTE_MS) == 0);
    assert(pthread_create(&thread, NULL, give_work, NULL) == 0);
    while (!status->guard.waiting_since)
        pause_for(MILLISECOND);
    assert(run(COMMAND_PARK, 0) == PARK_DONE && !status->park.copy_bytes);
    pthread_join(thread, NULL);
}

static void in_a_new_context(void)
{
    assert_parks(BLOCK);
    uint64_t copied = status->bytes_to_host;
    context_id++;
    pinned_count = 0; /* the pins went with the old one */
    assert_parks(BLOCK);
    assert(status->bytes_to_host > copied && pinned_count);
}

static void parks_that_are_refused(void)
{
    assert(cuStreamBeginCapture_v2() == 0);
    assert_refused(PARK_NOT_NOW, "capturing");
    assert(run(COMMAND_DROP_COPY, 0) == PARK_DONE && status->park.copy_bytes);
    assert(cuStreamEndCapture() == 0 && cuStreamBeginRecaptureToGraph() == 0);
    assert_refused(PARK_NOT_NOW, "capturing");
    assert(cuStreamEndCapture() == 0);

    drop_copy();
    status->park.host_limit = PAGE_BYTES;
    assert_refused(PARK_NOT_NOW, "host copy would take");
    status->park.host_limit = TOTAL;

    drop_copy();
    host_address_shift = PAGE_BYTES;
    assert_refused(PARK_IMPOSSIBLE, "cannot reach host memory");
    host_address_shift = 0;

    owning_context = 77;
    assert_refused(PARK_NOT_NOW, "none of its allocations");
    owning_context = 0;
    assert_parks(BLOCK);

    assert(cuIpcGetMemHandle(NULL, allocate()->address + PAGE_BYTES) == 0 && cuCtxSetFlags(1) == 0);
    assert_parks(BLOCK);
    assert(cuCtxSetFlags(0x80) == 0);
    assert_refused(PARK_IMPOSSIBLE, "shares GPU memory");
}

/* The copy is all that is left of the data, so it stays. */
static void with_the_context_gone(void)
{
    status->park.has_exported = false;
    assert(park(TOTAL) == PARK_DONE);
    context_id++;
    assert(run(COMMAND_UNPARK, 0) == PARK_IMPOSSIBLE && status->park.copy_bytes);
}

int main(void)
{
    working_launch = *standin_slot_cuLaunchKernel;
    *standin_slot_cuLaunchKernel = launch;
    *standin_slot_cuCtxGetId = get_context_id;
    *standin_slot_cuPointerGetAttribute = get_owner;
    *standin_slot_cuMemHostGetDevicePointer_v2 = get_device_pointer;
    has_context = true;
    start_gpu();
    become_service_thread();
    data = (uint64_t *)allocate()->address;
    write_data();

    before_the_first_park();
    allocations_that_are_left_alone();
    without_a_closed_gate();
    with_a_second_allocation();
    after_a_range_is_freed_and_mapped_again();
    with_a_pool_that_trims();
    waiting_leaves_room_for_a_checkpoint();
    a_copy_ahead_gives_way_to_work();
    in_a_new_context();
    parks_that_are_refused();
    with_the_context_gone();

    /* Freeing a parent frees every allocation under it. */
    assert(status->park.parked_bytes);
    record(_IOWR(RM_IOCTL, RM_FREE, struct rm_free), &(struct rm_free){ROOT, ROOT, DEVICE});
    assert(!status->park.parked_bytes);
    puts("all cycles intact");
    return 0;
}
