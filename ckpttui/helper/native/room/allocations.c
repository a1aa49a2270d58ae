/* Makes an allocation, or a new context, wait for room instead of failing. */
#include "room.h"

#include <string.h>

#define LOCATION_DEVICE 1
#define ROW_ALIGNMENT 512

struct allocation {
    const struct call *call;
    int device;
    uint64_t bytes;
    bool is_from_pool; /* then it may need no new memory at all */
    void (*undo)(const struct call *call);
};

static uint64_t whole_pages(uint64_t bytes)
{
    return (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
}

/* The driver tells only of the current context's device. For another, the answer is yes. */
static bool has_free(int device, uint64_t bytes)
{
    uint64_t free, total;
    return device != current_device() ||
           driver.cuMemGetInfo_v2((uintptr_t)&free, &total) != CUDA_SUCCESS || free >= bytes;
}

static bool spend_allowance(uint64_t bytes)
{
    uint64_t left = status->room.allowance;
    while (left >= bytes &&
           !atomic_compare_exchange_weak(&status->room.allowance, &left, left - bytes))
        continue;
    return !status->room.max_memory || left >= bytes;
}

/* Room that has just been granted is part of what the others have to keep free. */
static uint64_t to_keep_free(const struct gpu_terms *terms, const struct request *request)
{
    return request->attempts ? LEAST_FREE : terms->keep_free;
}

static bool names_pool(const struct call *call)
{
    return strstr(call->name, "FromPool");
}

static void trim_pool(const struct call *call)
{
    uint64_t pool = call->arguments[2];
    if (names_pool(call) ||
        driver.cuDeviceGetMemPool((uintptr_t)&pool, current_device()) == CUDA_SUCCESS)
        driver.cuMemPoolTrimTo(pool, (size_t)0);
}

/* Runs inside the gate. The check before the call keeps it out of room that is reserved for another
 * process. The check after it reads the terms again: either it sees a new reservation, or the
 * sharer sees this allocation before it lets anybody into that room. */
static int allocate_on_terms(const struct allocation *wanted, const struct gpu_terms *terms,
                             const struct request *request)
{
    uint64_t bytes = request->bytes, taken_before = memory_taken;
    bool is_allowed = !status->room.max_memory || bytes <= status->room.allowance;
    if (!wanted->is_from_pool &&
        !(is_allowed && has_free(wanted->device, bytes + to_keep_free(terms, request))))
        return CUDA_ERROR_OUT_OF_MEMORY;
    int result = make_call(wanted->call);
    /* A pool grows piece by piece until the card is full, and keeps the pieces when it fails. */
    if (result == CUDA_ERROR_OUT_OF_MEMORY && wanted->is_from_pool)
        trim_pool(wanted->call);
    if (result != CUDA_SUCCESS || memory_taken == taken_before)
        return result;
    if (has_free(wanted->device, to_keep_free(terms, request)) && spend_allowance(bytes))
        return CUDA_SUCCESS;
    wanted->undo(wanted->call);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

static int allocate(const struct allocation *wanted)
{
    struct request request = {.kind = REQUEST_MEMORY, .bytes = whole_pages(wanted->bytes)};
    enum answer answer = GRANTED;
    int result;
    do {
        gate_enter(wanted->call);
        bool shared = answer != NO_SHARER && wanted->bytes && is_shared();
        request.device = shared ? describe_device(wanted->device, true) : NULL;
        const struct gpu_terms *terms = terms_for(request.device);
        shared = terms && wanted->bytes <= request.device->total_bytes;
        result = shared ? allocate_on_terms(wanted, terms, &request) : make_call(wanted->call);
        gate_leave_after_work(wanted->call);
        if (!shared || result != CUDA_ERROR_OUT_OF_MEMORY)
            break;
        answer = request_room(&request);
    } while (answer != DENIED);
    end_request(&request);
    return result;
}

static uint64_t result_of(const struct call *call)
{
    return *(const uint64_t *)call->arguments[0];
}

static void free_memory(const struct call *call)
{
    driver.cuMemFree_v2(result_of(call));
}

static void release_memory(const struct call *call)
{
    driver.cuMemRelease(result_of(call));
}

/* A pool gives memory back only once the stream has reached the free. */
static void free_to_pool_and_trim(const struct call *call)
{
    bool per_thread = strstr(call->name, "_ptsz");
    uint64_t stream = call->arguments[names_pool(call) ? 3 : 2];
    (per_thread ? driver.cuMemFreeAsync_ptsz : driver.cuMemFreeAsync)(result_of(call), stream);
    (per_thread ? driver.cuStreamSynchronize_ptsz : driver.cuStreamSynchronize)(stream);
    trim_pool(call);
}

/* cuMemAlloc(pointer, bytes) */
int on_allocate(const struct call *call)
{
    return allocate(
        &(struct allocation){call, current_device(), call->arguments[1], false, free_memory});
}

/* cuMemAllocPitch(pointer, pitch, width, height, element) */
int on_allocate_rows(const struct call *call)
{
    uint64_t bytes, pitch = (call->arguments[2] + ROW_ALIGNMENT - 1) & -(uint64_t)ROW_ALIGNMENT;
    if (__builtin_mul_overflow(pitch, call->arguments[3], &bytes))
        bytes = UINT64_MAX;
    return allocate(&(struct allocation){call, current_device(), bytes, false, free_memory});
}

/* cuMemCreate(handle, bytes, properties, flags) */
int on_create_memory(const struct call *call)
{
    const struct {
        int kind, handle_kinds, location, device;
    } *properties = (void *)call->arguments[2];
    int device = properties && properties->location == LOCATION_DEVICE ? properties->device : -1;
    return allocate(&(struct allocation){call, device, call->arguments[1], false, release_memory});
}

/* cuMemAllocAsync(pointer, bytes, stream). The FromPool version has a pool before the stream. */
int on_allocate_from_pool(const struct call *call)
{
    return allocate(&(struct allocation){call, current_device(), call->arguments[1], true,
                                         free_to_pool_and_trim});
}

/* The room is made first, and the call is made only once. Repeating it while room came little by
 * little has ended in a GPU fault. */
static int make_context(const struct call *call, int ordinal)
{
    struct request request = {.kind = REQUEST_CONTEXT};
    await_sharer();
    gate_enter(call);
    request.device = is_shared() ? describe_device(ordinal, true) : NULL;
    if (terms_for(request.device)) {
        gate_leave_after_work(call);
        request_room(&request);
        gate_enter(call);
    }
    int result = make_call(call);
    gate_leave_after_work(call);
    end_request(&request);
    return result;
}

/* cuDevicePrimaryCtxRetain(context, device) */
int on_retain_context(const struct call *call)
{
    int flags, is_active = false, ordinal = (int)call->arguments[1];
    gate_enter(call);
    driver.cuDevicePrimaryCtxGetState((uint64_t)ordinal, &flags, &is_active);
    int result = is_active ? make_call(call) : CUDA_SUCCESS;
    gate_leave_after_work(call);
    return is_active ? result : make_context(call, ordinal);
}

/* The device is the last argument. Version 2 has three arguments, 3 has five and 4 has four. */
int on_create_context(const struct call *call)
{
    char version = call->name[strlen(call->name) - 1];
    return make_context(call, (int)call->arguments[version == '2' ? 2 : version == '3' ? 4 : 3]);
}
