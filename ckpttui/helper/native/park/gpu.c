/* The CUDA calls that a park makes, in the application's context and on a stream of its own. */
#include "park.h"

#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CUDA_ERROR_INVALID_VALUE 1
#define STREAM_NON_BLOCKING 1
#define REGISTER_DEVICE_MAP 2
#define POINTER_CONTEXT 1
#define EVENT_WITHOUT_TIMING 2
#define CUDA_ERROR_NOT_READY 600
/* A card has about this many slices, within these sizes. Smaller ones would only cost time. */
#define SLICES_A_CARD 512
#define LARGEST_SLICE (128 * MIB)
/* A kernel that reads host memory holds up the driver's own work, so each is kept short. */
#define PAGES_A_KERNEL 4

#define FUNCTIONS(ROW)                     \
    ROW(cuCtxGetCurrent)                   \
    ROW(cuCtxGetDevice)                    \
    ROW(cuCtxGetId)                        \
    ROW(cuCtxRecordEvent)                  \
    ROW(cuCtxSetCurrent)                   \
    ROW(cuCtxSynchronize)                  \
    ROW(cuDeviceGetCount)                  \
    ROW(cuDeviceGetUuid_v2)                \
    ROW(cuDevicePrimaryCtxGetState)        \
    ROW(cuDevicePrimaryCtxRelease_v2)      \
    ROW(cuDevicePrimaryCtxRetain)          \
    ROW(cuDeviceTotalMem_v2)               \
    ROW(cuEventCreate)                     \
    ROW(cuEventDestroy_v2)                 \
    ROW(cuEventQuery)                      \
    ROW(cuLaunchKernel)                    \
    ROW(cuMemAlloc_v2)                     \
    ROW(cuMemFree_v2)                      \
    ROW(cuMemGetAddressRange_v2)           \
    ROW(cuMemGetInfo_v2)                   \
    ROW(cuMemHostGetDevicePointer_v2)      \
    ROW(cuMemHostRegister_v2)              \
    ROW(cuMemHostUnregister)               \
    ROW(cuMemRelease)                      \
    ROW(cuMemRetainAllocationHandle)       \
    ROW(cuMemcpyDtoHAsync_v2)              \
    ROW(cuMemcpyHtoDAsync_v2)              \
    ROW(cuMemsetD8Async)                   \
    ROW(cuModuleGetFunction)               \
    ROW(cuModuleLoadData)                  \
    ROW(cuPointerGetAttribute)             \
    ROW(cuStreamCreate)                    \
    ROW(cuStreamQuery)                     \
    ROW(cuStreamSynchronize)               \
    ROW(cuThreadExchangeStreamCaptureMode)

static struct {
    FUNCTIONS(FUNCTION_FIELD)
} cuda;

#define TRY(name, first, ...) unpatched(cuda.name)((uint64_t)(first), ##__VA_ARGS__)
#define CHECK(name, ...) succeeded(#name, TRY(name, __VA_ARGS__))

/* One small allocation on the GPU holds this. */
struct workspace {
    char key[KEY_BYTES];
    struct page_move to_move[MOST_PAGES_A_LAUNCH], to_digest[MOST_PAGES_A_LAUNCH];
    struct digest digests[MOST_PAGES_A_LAUNCH];
};

_Static_assert(sizeof(struct workspace) < SMALLEST_PARKED, "the workspace is never parked");

static uint8_t gpu_uuid[16];
static int device = -1; /* it keeps its number when a restore moves it to another GPU */
static bool is_entered, has_used_stream;
static _Atomic uint64_t slice_bytes = SMALLEST_PARKED;
static uint64_t context;

/* These last as long as the context does. */
static struct {
    uint64_t context_id;
    void *stream, *digest_stream; /* with two, pages are verified while others are copied */
    void *module, *digest_pages, *move_pages;
    struct workspace *workspace;
    bool has_key;
} own;

/* The moves that the copy engine has refused. They wait for the kernel. */
static struct page_move deferred[MOST_PAGES_A_LAUNCH];
static size_t deferred_count;

bool find_parking_functions(const struct libcuda *libcuda)
{
#define AND_FIND(name) &&(cuda.name = find_function(libcuda, #name))
    return true FUNCTIONS(AND_FIND);
}

static bool succeeded(const char *name, int result)
{
    return result == CUDA_SUCCESS ||
           fail(result == CUDA_ERROR_OUT_OF_MEMORY ? PARK_NOT_NOW : PARK_IMPOSSIBLE,
                "%s failed with CUDA error %d", name, result);
}

static int find_device(const uint8_t *uuid)
{
    int count = 0;
    uint8_t found[sizeof gpu_uuid];
    TRY(cuDeviceGetCount, &count);
    while (count--)
        if (!TRY(cuDeviceGetUuid_v2, found, count) && !memcmp(found, uuid, sizeof found))
            break;
    return count;
}

static bool learn_device(void)
{
    uint64_t total, bytes = SMALLEST_PARKED;
    if (!CHECK(cuDeviceGetUuid_v2, gpu_uuid, device) || !CHECK(cuDeviceTotalMem_v2, &total, device))
        return false;
    while (bytes < LARGEST_SLICE && 2 * bytes <= total / SLICES_A_CARD)
        bytes *= 2;
    slice_bytes = bytes;
    return true;
}

bool gpu_enter(const uint8_t *uuid, bool *is_new_context)
{
    int flags, is_active = false, found = uuid ? find_device(uuid) : device;
    uint64_t id;
    if (is_entered)
        return true;
    if (found != device && (status->park.copy_bytes || status->copy.sliced_bytes))
        return fail(PARK_NOT_NOW, "its host copy is of another GPU");
    if (!CHECK(cuThreadExchangeStreamCaptureMode, &(int){CAPTURE_MODE_RELAXED}))
        return false;
    if (found >= 0 && !CHECK(cuDevicePrimaryCtxGetState, found, &flags, &is_active))
        return false;
    if ((*is_new_context = !is_active))
        return own.context_id ? fail(PARK_NOT_NOW, "it has reset its context")
                              : fail(PARK_IMPOSSIBLE, "it does not use its GPU's primary context");
    if (!CHECK(cuDevicePrimaryCtxRetain, &context, found))
        return false;
    device = found;
    is_entered = true;
    if (!CHECK(cuCtxSetCurrent, context) || !CHECK(cuCtxGetId, context, &id))
        return false;
    if ((*is_new_context = id + 1 != own.context_id))
        own = (__typeof__(own)){.context_id = id + 1};
    return !uuid || learn_device();
}

void gpu_leave(void)
{
    if (!is_entered)
        return;
    if (own.digest_stream && has_used_stream) { /* after a failure, work may be under way */
        TRY(cuStreamSynchronize, own.stream);
        TRY(cuStreamSynchronize, own.digest_stream);
    }
    deferred_count = 0;
    TRY(cuCtxSetCurrent, NULL);
    TRY(cuDevicePrimaryCtxRelease_v2, device);
    is_entered = has_used_stream = false;
}

bool gpu_of_this_thread(uint8_t *uuid)
{
    int ordinal, flags, is_active = false;
    uint64_t current = 0, primary = 0;
    if (TRY(cuCtxGetDevice, &ordinal) || TRY(cuCtxGetCurrent, &current) ||
        TRY(cuDevicePrimaryCtxGetState, ordinal, &flags, &is_active) || !is_active ||
        TRY(cuDevicePrimaryCtxRetain, &primary, ordinal))
        return false;
    TRY(cuDevicePrimaryCtxRelease_v2, ordinal);
    return current == primary && !TRY(cuDeviceGetUuid_v2, uuid, ordinal);
}

bool gpu_is_last_entered(const uint8_t *uuid)
{
    return !memcmp(uuid, gpu_uuid, sizeof gpu_uuid);
}

uint64_t gpu_slice_bytes(void)
{
    return slice_bytes;
}

/* A synchronisation could not be given up, and a kernel may be waiting for a call that is held. */
bool gpu_await_idle(uint64_t deadline)
{
    void *event;
    if (!CHECK(cuEventCreate, &event, EVENT_WITHOUT_TIMING))
        return false;
    int result = TRY(cuCtxRecordEvent, context, event);
    while (!result && (result = TRY(cuEventQuery, event)) == CUDA_ERROR_NOT_READY &&
           now() < deadline) {
        pause_for(MILLISECOND / 10);
        result = CUDA_SUCCESS;
    }
    TRY(cuEventDestroy_v2, event);
    if (result == CUDA_ERROR_NOT_READY)
        return fail(PARK_NOT_NOW, "its work on the GPU did not come to a pause");
    return succeeded("cuEventQuery", result);
}

bool gpu_settle_pools(void)
{
    return CHECK(cuCtxSynchronize, 0);
}

/* cuMemcpyAsync would take an unused part of a pool for host memory, and crash. */
static int start_copy(uint64_t to, uint64_t from, size_t bytes, bool to_gpu, void *stream)
{
    has_used_stream = true;
    return to_gpu ? TRY(cuMemcpyHtoDAsync_v2, to, from, bytes, stream)
                  : TRY(cuMemcpyDtoHAsync_v2, to, from, bytes, stream);
}

bool gpu_write(uint64_t to, const void *from, size_t bytes)
{
    return succeeded("a copy", start_copy(to, (uintptr_t)from, bytes, true, own.stream)) &&
           CHECK(cuStreamSynchronize, own.stream);
}

bool gpu_read(void *to, uint64_t from, size_t bytes)
{
    return succeeded("a copy", start_copy((uintptr_t)to, from, bytes, false, own.stream)) &&
           CHECK(cuStreamSynchronize, own.stream);
}

static bool make_key(void)
{
    char *key = malloc(KEY_BYTES);
    size_t made = 0;
    for (long got = 0; key && got >= 0 && (made += (size_t)got) < KEY_BYTES;)
        got = syscall(SYS_getrandom, key + made, KEY_BYTES - made, 0);
    own.has_key = made == KEY_BYTES
                      ? gpu_write((uintptr_t)own.workspace, key, KEY_BYTES)
                      : fail(PARK_IMPOSSIBLE, "it cannot get a random key from the kernel");
    free(key);
    return own.has_key;
}

bool gpu_load_kernels(void)
{
    if (!own.workspace && gpu_free_bytes() < LEAST_FREE + SMALLEST_PARKED)
        return fail(PARK_NOT_NOW, "its GPU has too little free for a first park");
    return (own.stream || CHECK(cuStreamCreate, &own.stream, STREAM_NON_BLOCKING)) &&
           (own.digest_stream || CHECK(cuStreamCreate, &own.digest_stream, STREAM_NON_BLOCKING)) &&
           (own.module || CHECK(cuModuleLoadData, &own.module, parking_kernels)) &&
           CHECK(cuModuleGetFunction, &own.digest_pages, own.module, "digest_pages") &&
           CHECK(cuModuleGetFunction, &own.move_pages, own.module, "move_pages") &&
           (own.workspace || CHECK(cuMemAlloc_v2, &own.workspace, sizeof *own.workspace)) &&
           (own.has_key || make_key());
}

/* libcuda knows no range in the driver's own allocations, nor in the unused parts of a pool. */
bool gpu_is_applications(uint64_t start, uint64_t length)
{
    for (uint64_t at = start; at < start + length; at += PAGE_BYTES) {
        uint64_t base, size, owner = 0;
        if (TRY(cuMemGetAddressRange_v2, &base, &size, at) == CUDA_SUCCESS)
            return TRY(cuPointerGetAttribute, &owner, POINTER_CONTEXT, at) == CUDA_SUCCESS &&
                   (!owner || owner == context);
    }
    return false;
}

uint64_t gpu_applications_handle(uint64_t address)
{
    uint64_t handle = 0;
    if (TRY(cuMemRetainAllocationHandle, &handle, address) != CUDA_SUCCESS)
        return 0;
    TRY(cuMemRelease, handle);
    return handle;
}

uint64_t gpu_free_bytes(void)
{
    uint64_t free, total;
    return TRY(cuMemGetInfo_v2, &free, &total) == CUDA_SUCCESS ? free : UINT64_MAX;
}

/* The driver has read the list by the time that the copy returns, since it is not pinned. */
static bool send_list(struct page_move *list, const struct page_move *pages, size_t count,
                      void *stream)
{
    size_t bytes = count * sizeof *pages;
    return succeeded("a copy", start_copy((uintptr_t)list, (uintptr_t)pages, bytes, true, stream));
}

static bool launch(void *kernel, struct page_move *list, size_t count, void *stream)
{
    void *key = own.workspace->key, *digests = own.workspace->digests;
    void *parameters[] = {&list, &key, &digests};
    return CHECK(cuLaunchKernel, kernel, (unsigned)count, BLOCKS_PER_PAGE, 1, KERNEL_THREADS, 1, 1,
                 0, stream, parameters, NULL);
}

/* In a synchronisation, a pool could give back memory that the other stream is still filling. */
static bool poll_until_done(void *stream)
{
    int result;
    while ((result = TRY(cuStreamQuery, stream)) == CUDA_ERROR_NOT_READY)
        pause_for(MILLISECOND / 10);
    return succeeded("cuStreamQuery", result);
}

bool gpu_digest(const struct page_move *pages, size_t count, struct digest *digests)
{
    uint64_t on_gpu = (uintptr_t)own.workspace->digests, bytes = count * sizeof *digests;
    void *stream = own.digest_stream;
    return CHECK(cuMemsetD8Async, on_gpu, 0, bytes, stream) &&
           send_list(own.workspace->to_digest, pages, count, stream) &&
           launch(own.digest_pages, own.workspace->to_digest, count, stream) &&
           succeeded("a copy", start_copy((uintptr_t)digests, on_gpu, bytes, false, stream)) &&
           poll_until_done(stream);
}

bool gpu_launch_moves(const struct page_move *moves, size_t count)
{
    struct page_move *list = own.workspace->to_move;
    bool done = send_list(list, moves, count, own.stream);
    for (size_t at = 0; done && at < count; at += PAGES_A_KERNEL)
        done = launch(own.move_pages, list + at, at_most(count - at, PAGES_A_KERNEL), own.stream);
    return done;
}

static bool launch_deferred(void)
{
    size_t count = deferred_count;
    deferred_count = 0;
    return !count || gpu_launch_moves(deferred, count);
}

bool gpu_finish(void)
{
    return launch_deferred() && CHECK(cuStreamSynchronize, own.stream);
}

static size_t length_of_run(const struct page_move *moves, size_t count)
{
    size_t length = 1;
    while (length < count && moves[length].to == moves->to + length * PAGE_BYTES &&
           moves[length].from == moves->from + length * PAGE_BYTES)
        length++;
    return length;
}

/* A copy cannot cover several of a pool's allocations, or the gaps between them. A kernel can. */
bool gpu_start_moves(const struct page_move *moves, size_t count, bool to_gpu)
{
    if (deferred_count + count > MOST_PAGES_A_LAUNCH && !launch_deferred())
        return false;
    for (size_t run; count; moves += run, count -= run) {
        run = length_of_run(moves, count);
        int result = start_copy(moves->to, moves->from, run * PAGE_BYTES, to_gpu, own.stream);
        if (result != CUDA_ERROR_INVALID_VALUE && !succeeded("a copy", result))
            return false;
        for (size_t i = 0; result != CUDA_SUCCESS && i < run; i++)
            deferred[deferred_count++] = moves[i];
    }
    return true;
}

bool gpu_pin(void *memory, size_t bytes)
{
    void *for_kernels = NULL;
    if (!CHECK(cuMemHostRegister_v2, memory, bytes, REGISTER_DEVICE_MAP))
        return false;
    if (CHECK(cuMemHostGetDevicePointer_v2, &for_kernels, memory, 0) && for_kernels == memory)
        return true;
    gpu_unpin(memory);
    return fail(PARK_IMPOSSIBLE, "its GPU cannot reach host memory at the host's addresses");
}

bool gpu_unpin(void *memory)
{
    return CHECK(cuMemHostUnregister, memory);
}

bool gpu_allocate(uint64_t *address, size_t bytes)
{
    return CHECK(cuMemAlloc_v2, address, bytes);
}

bool gpu_free(uint64_t address)
{
    return CHECK(cuMemFree_v2, address);
}

void gpu_reset_in_child(void)
{
    memset(&own, 0, sizeof own);
    device = -1;
    is_entered = false;
    deferred_count = 0;
}
