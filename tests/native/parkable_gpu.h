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
int cuStreamBeginCapture_v2(void), cuStreamEndCapture(void), cuIpcGetMemHandle(void *, void *);
int cuStreamBeginRecaptureToGraph(void), cuCtxSetFlags(unsigned);
int cuMemExportToShareableHandle(void *, void *), cuMemRelease(void *);

/* The GPU: its kernel module, and the part of libcuda that manages memory. */

static const uint64_t uuid[2] = {7, 9};
static pthread_mutex_t gpu = PTHREAD_MUTEX_INITIALIZER;
static struct block {
    char *address;
    size_t bytes;
    bool is_in_pool, is_drivers;
    bool is_spare; /* its pool gives it back at the next synchronisation */
} blocks[16];
/* Each is a file, so that a part of one can be mapped, and in several places. */
static struct object {
    uint32_t handle;
    size_t bytes;
    int file;
} objects[64];
static _Atomic int64_t free_bytes = TOTAL;
static _Atomic bool has_context;
static _Atomic unsigned maps_to_fail;
static uint64_t unmap_that_fails; /* its address */

/* For 0, one that is not in use. */
static struct object *object_with(uint32_t handle)
{
    for (struct object *each = objects; each < objects + COUNT(objects); each++)
        if (each->handle == handle)
            return each;
    return NULL;
}

/* New memory is not known to be zeros. */
static uint32_t take_memory(const struct rm_allocation *call)
{
    size_t bytes = call->parameters->size;
    assert(!object_with(call->object) && !call->parameters->offset);
    memset(call->parameters, 0xEE, sizeof *call->parameters);
    if (free_bytes < (int64_t)bytes)
        return STATUS_NO_MEMORY;
    free_bytes -= bytes;
    int file = memfd_create("object", MFD_CLOEXEC);
    assert(ftruncate(file, bytes) == 0);
    for (size_t at = 0; at < bytes; at += PAGE_BYTES)
        assert(pwrite(file, "\x55", 1, at) == 1);
    *object_with(0) = (struct object){call->object, bytes, file};
    return 0;
}

static uint32_t map_memory(const struct uvm_map *call)
{
    const struct object *object = object_with(call->object);
    assert(object && call->offset + call->length <= object->bytes);
    if (maps_to_fail)
        return maps_to_fail--;
    assert(mmap((void *)call->base, call->length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
                object->file, call->offset) != MAP_FAILED);
    return 0;
}

static void *reserve(void *address, size_t bytes)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED : 0);
    return mmap(address, bytes, PROT_NONE, flags, -1, 0);
}

static int kernel_module(int fd, unsigned long request, void *argument)
{
    pthread_mutex_lock(&gpu);
    if (request == UVM_MAP) {
        ((struct uvm_map *)argument)->status = map_memory(argument);
    } else if (request == UVM_UNMAP && *(uint64_t *)argument == unmap_that_fails) {
        ((struct uvm_unmap *)argument)->status = 1;
    } else if (request == UVM_UNMAP) {
        const struct uvm_unmap *call = argument;
        assert(reserve((void *)call->base, call->length) != MAP_FAILED);
    } else if (is_gpu_allocation(request, argument)) {
        ((struct rm_allocation *)argument)->status = take_memory(argument);
    } else if (is_rm_call(request, RM_FREE)) {
        struct object *object = object_with(((struct rm_free *)argument)->object);
        assert(object && close(object->file) == 0);
        free_bytes += object->bytes;
        object->handle = 0;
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
    char *memory = reserve(NULL, bytes);
    pthread_mutex_lock(&gpu);
    struct block *block = block_at(0);
    *block = (struct block){memory, bytes, is_in_pool};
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
    standin_ioctl(-1, UVM_MAKE_RANGE, &(struct uvm_range){map.base, map.length});
    standin_ioctl(-1, UVM_MAP, &map);
    struct rm_control control = {ROOT, DEVICE, 0x800201, 0, (uint32_t[]){1, 2}, 8};
    standin_ioctl(-1, _IOWR(RM_IOCTL, RM_CONTROL, struct rm_control), &control);
    return CUDA_SUCCESS;
}

/* As from driver 590 on, freeing a range gives no length. */
static void free_block(struct block *block)
{
    standin_ioctl(-1, UVM_FREE_RANGE, (uint64_t[2]){(uintptr_t)block->address});
    standin_ioctl(-1, RM_FREE_REQUEST, &(struct rm_free){ROOT, DEVICE, handle_of(block)});
    delete_block(block);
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
    free_block(block);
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
    size_t at = 0;
    while (pinned[at] != memory)
        assert(++at < pinned_count);
    pinned[at] = pinned[--pinned_count];
    return CUDA_SUCCESS;
}

static void start_gpu(void)
{
    standin_set_kernel_module(kernel_module);
    standin_set_memory_manager(manage, uuid);
    *standin_slot_cuMemHostRegister_v2 = pin, *standin_slot_cuMemHostUnregister = unpin;
    standin_init();
    assert(InitializeInjection() == 1 && status->room.is_supported && status->park.is_supported);
    status->park.host_limit = status->copy.keep_bytes = TOTAL;
}

/* The application's data. Each page of a block begins with the block's version, or with 0. */

static _Thread_local uint64_t *data, version;

static uint64_t word_of(size_t page)
{
    return page == version % 4 ? 0 : version + page;
}

static inline void write_data(void)
{
    version++;
    for (size_t page = 0; page < BLOCK / PAGE_BYTES; page++)
        data[page * WORDS_A_PAGE] = word_of(page);
}

static inline void check_data(void)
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
