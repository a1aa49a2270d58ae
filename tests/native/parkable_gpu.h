/* A GPU on which the helper can park. Touching parked memory kills the program, and so does an
 * ioctl that makes no sense. */
#include "service_thread.h"

#include "park/park.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#define TOTAL (256 * MIB)
#define BLOCK SMALLEST_PARKED
#define WORDS_A_PAGE (PAGE_BYTES / sizeof(uint64_t))
#define ROOT 0xC1D00001
#define DEVICE 0x5C000002
#define FIRST_HANDLE 0x5C000100
#define MINUTE_MS 60000
#define CUDA_ERROR_INVALID_VALUE 1
#define CUDA_ERROR_NOT_FOUND 500
#define CUDA_ERROR_NOT_READY 600

enum { ALLOCATE, FREE, MAKE_CONTEXT, FREE_BYTES, TOTAL_BYTES, HAS_CONTEXT, ALLOCATE_IN_POOL,
       FIND_RANGE, CHECK_COPY };

void standin_set_memory_manager(void *function, const void *uuid);
extern void **standin_slot_cuMemHostRegister_v2, **standin_slot_cuMemHostUnregister;
int cuDevicePrimaryCtxRetain(uint64_t *, int), cuLaunchHostFunc(void (*)(void));
int cuMemAlloc_v2(void *, size_t), cuMemAllocAsync(void *, size_t, void *), cuMemFree_v2(void *);
int cuMemCreate(void *, size_t, const int *, uint64_t), cuMemGetInfo_v2(uint64_t *, uint64_t *);
int cuDeviceGetAttribute(int *, int, int), cuDeviceGetName(char *, int, int);
int cuDeviceGetUuid_v2(void *, int), cuDeviceTotalMem_v2(uint64_t *, int);
int cuStreamBeginCapture_v2(void), cuStreamEndCapture(void), cuIpcGetMemHandle(void);

/* The GPU: its kernel module, and the part of libcuda that manages memory. */

static const uint64_t uuid[2] = {7, 9};
static pthread_mutex_t gpu = PTHREAD_MUTEX_INITIALIZER;
static struct block {
    char *address;
    size_t bytes;
    bool is_in_pool, has_memory, is_drivers;
} blocks[16];
static _Atomic int64_t free_bytes = TOTAL;
static _Atomic bool has_context;
static _Atomic unsigned maps_to_fail;
static uint64_t unmap_that_fails; /* its address */

static uint32_t take_memory(const struct rm_allocation *call)
{
    struct block *block = &blocks[call->object - FIRST_HANDLE];
    assert(!block->has_memory && call->parameters->size == block->bytes);
    memset(call->parameters, 0xEE, sizeof *call->parameters);
    if (free_bytes < (int64_t)block->bytes)
        return STATUS_NO_MEMORY;
    free_bytes -= block->bytes;
    block->has_memory = true;
    return 0;
}

/* New memory is not known to be zeros. */
static uint32_t map_memory(const struct uvm_map *call)
{
    struct block *block = &blocks[call->object - FIRST_HANDLE];
    assert(block->has_memory && call->base == (uintptr_t)block->address);
    if (maps_to_fail)
        return maps_to_fail--;
    assert(mprotect(block->address, call->length, PROT_READ | PROT_WRITE) == 0);
    for (size_t at = 0; at < call->length; at += PAGE_BYTES)
        block->address[at] = 0x55;
    return 0;
}

static int kernel_module(int fd, unsigned long request, void *argument)
{
    pthread_mutex_lock(&gpu);
    if (request == UVM_MAP) {
        ((struct uvm_map *)argument)->status = map_memory(argument);
    } else if (request == UVM_UNMAP && *(uint64_t *)argument == unmap_that_fails) {
        ((struct uvm_unmap *)argument)->status = 1;
    } else if (request == UVM_UNMAP || request == UVM_FREE_RANGE) {
        const struct uvm_unmap *call = argument;
        assert(madvise((void *)call->base, call->length, MADV_DONTNEED) == 0);
        assert(mprotect((void *)call->base, call->length, PROT_NONE) == 0);
    } else if (is_rm_call(request, RM_ALLOC)) {
        ((struct rm_allocation *)argument)->status = take_memory(argument);
    } else if (is_rm_call(request, RM_FREE)) {
        struct block *block = &blocks[((struct rm_free *)argument)->object - FIRST_HANDLE];
        assert(block->has_memory);
        block->has_memory = false;
        free_bytes += block->bytes;
    }
    pthread_mutex_unlock(&gpu);
    return 0;
}

/* The block that holds the address. For 0, one that is not in use. The caller holds `gpu`. */
static struct block *block_at(uint64_t address)
{
    for (struct block *each = blocks; each < blocks + COUNT(blocks); each++)
        if (address ? address - (uintptr_t)each->address < each->bytes : !each->bytes)
            return each;
    return NULL;
}

static void delete_block(struct block *block)
{
    pthread_mutex_lock(&gpu);
    assert(munmap(block->address, block->bytes) == 0);
    *block = (struct block){0};
    pthread_mutex_unlock(&gpu);
}

static uint32_t handle_of(const struct block *block)
{
    return FIRST_HANDLE + (uint32_t)(block - blocks);
}

static struct uvm_map mapping_of(const struct block *block)
{
    struct uvm_map map = {(uintptr_t)block->address, block->bytes, .gpu_count = 1, -1, ROOT,
                          handle_of(block)};
    memcpy(map.gpus[0].uuid, uuid, sizeof uuid);
    return map;
}

static int add_block(size_t bytes, bool is_in_pool, uint64_t *address)
{
    bytes = (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    char *memory = mmap(NULL, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_lock(&gpu);
    struct block *block = block_at(0);
    *block = (struct block){memory, bytes, is_in_pool, false};
    pthread_mutex_unlock(&gpu);

    struct rm_allocation call = {ROOT, DEVICE, handle_of(block), CLASS_VIDEO_MEMORY,
                                 &(struct video_memory){.size = bytes}};
    standin_ioctl(-1, _IOWR(RM_IOCTL, RM_ALLOC, struct rm_allocation), &call);
    if (call.status) {
        delete_block(block);
        return CUDA_ERROR_OUT_OF_MEMORY;
    }
    struct uvm_map map = mapping_of(block);
    *address = map.base;
    standin_ioctl(-1, UVM_MAP, &map);
    struct rm_control control = {ROOT, DEVICE, 0x800201, 0, (uint32_t[]){1, 2}, 8};
    standin_ioctl(-1, _IOWR(RM_IOCTL, RM_CONTROL, struct rm_control), &control);
    return CUDA_SUCCESS;
}

static int manage(int operation, uint64_t argument, uint64_t *result)
{
    if (operation > CHECK_COPY)
        return CUDA_SUCCESS;
    if (operation == ALLOCATE || operation == ALLOCATE_IN_POOL)
        return add_block(argument, operation == ALLOCATE_IN_POOL, result);
    if (operation < FIND_RANGE && operation != FREE) {
        has_context = has_context || operation == MAKE_CONTEXT;
        *result = operation == FREE_BYTES    ? free_bytes
                  : operation == TOTAL_BYTES ? TOTAL
                                             : has_context;
        return CUDA_SUCCESS;
    }
    pthread_mutex_lock(&gpu);
    struct block *block = block_at(argument);
    pthread_mutex_unlock(&gpu);
    if (operation == FIND_RANGE)
        return block && !block->is_drivers ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
    if (operation == CHECK_COPY)
        return block && block->is_in_pool ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
    standin_ioctl(-1, UVM_FREE_RANGE, &(struct uvm_unmap){argument, block->bytes});
    standin_ioctl(-1, _IOWR(RM_IOCTL, RM_FREE, struct rm_free),
                  &(struct rm_free){ROOT, DEVICE, handle_of(block)});
    delete_block(block);
    return CUDA_SUCCESS;
}

static void *pinned[64];
static size_t pinned_count;

static int pin(void *memory)
{
    assert(pinned_count < COUNT(pinned));
    pinned[pinned_count++] = memory;
    return CUDA_SUCCESS;
}

static int unpin(void *memory)
{
    assert(pinned_count && pinned[--pinned_count] == memory);
    return CUDA_SUCCESS;
}

static void start_gpu(void)
{
    standin_set_kernel_module(kernel_module);
    standin_set_memory_manager(manage, uuid);
    *standin_slot_cuMemHostRegister_v2 = pin, *standin_slot_cuMemHostUnregister = unpin;
    standin_init();
    assert(InitializeInjection() == 1 && status->room.is_supported && status->park.is_supported);
    status->park.host_limit = TOTAL;
}

/* The application's data. Each page of a block begins with the block's version, or with 0. */

static _Thread_local uint64_t *data, version;

static uint64_t word_of(size_t page)
{
    return page == version % 4 ? 0 : version + page;
}

static void write_data(void)
{
    version++;
    for (size_t page = 0; page < BLOCK / PAGE_BYTES; page++)
        data[page * WORDS_A_PAGE] = word_of(page);
}

static void check_data(void)
{
    for (size_t page = 0; page < BLOCK / PAGE_BYTES; page++)
        assert(data[page * WORDS_A_PAGE] == word_of(page));
}

/* ckpttui's part. */

static enum park_result run(enum command command, uint64_t argument)
{
    status->command_bytes = argument;
    status->command = command;
    if (state == LOCKED)
        assert(exchange(ACTION, UNLOCK, 0) == 0);
    assert(exchange(GET_STATE, 0, 0) == 0 && status->command == COMMAND_NONE);
    assert((status->guard.gate == PHASE_OPEN) == !status->park.parked_bytes);
    return status->park.result;
}

static enum park_result park(uint64_t bytes)
{
    status->park.is_coming = true;
    assert(exchange(ACTION, LOCK, MINUTE_MS) == 0);
    return run(COMMAND_PARK, bytes);
}
