/* Makes an allocation, or a new context, wait for room instead of failing. */
#include "../park/park.h"
#include "room.h"

#include <string.h>

#define ROW_ALIGNMENT 512
#define ARRAY_WITHOUT_MEMORY (0x40 | 0x80) /* the flags for a sparse one, and one mapped later */
#define TIME_TO_PRINT (5 * MILLISECOND)

enum source {
    PLAIN,
    WITH_HANDLE,
    POOL, /* it may need no new memory at all */
    ARRAY,
};

struct wanted_memory {
    const struct call *call;
    int device;
    uint64_t bytes;
    enum source source;
    void (*undo)(const struct call *call);
};

static uint64_t whole_pages(uint64_t bytes)
{
    return (bytes + HUGE_PAGE - 1) / HUGE_PAGE * HUGE_PAGE;
}

/* The driver tells only of the current context's device. For another, the answer is yes, as it is
 * under a sharer that reserves no room. */
static bool has_free(int device, uint64_t bytes)
{
    uint64_t free, total;
    return status->copy.only_caps || device != current_device() ||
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

static int make(const struct wanted_memory *wanted)
{
    if (wanted->source == POOL || wanted->source == ARRAY || wanted->device != current_device())
        return make_call(wanted->call);
    return make_sliced(wanted->call, wanted->bytes, wanted->source == WITH_HANDLE);
}

/* Runs inside the gate. The check before the call keeps it out of room that is reserved for another
 * process. The check after it reads the terms again: either it sees a new reservation, or the
 * sharer sees this allocation before it lets anybody into that room. */
static int allocate_on_terms(const struct wanted_memory *wanted, const struct gpu_terms *terms,
                             const struct request *request)
{
    uint64_t bytes = request->bytes, taken_before = memory_taken;
    bool is_allowed = !status->room.max_memory || bytes <= status->room.allowance;
    if (wanted->source != POOL &&
        !(is_allowed && has_free(wanted->device, bytes + to_keep_free(terms, request))))
        return CUDA_ERROR_OUT_OF_MEMORY;
    int result = make(wanted);
    /* A pool grows piece by piece until the card is full, and keeps the pieces when it fails. */
    if (result == CUDA_ERROR_OUT_OF_MEMORY && wanted->source == POOL)
        trim_pool(wanted->call);
    if (result != CUDA_SUCCESS || memory_taken == taken_before)
        return result;
    if (has_free(wanted->device, to_keep_free(terms, request)) && spend_allowance(bytes))
        return CUDA_SUCCESS;
    wanted->undo(wanted->call);
    return CUDA_ERROR_OUT_OF_MEMORY;
}

/* The sharer's reason for a refusal is printed before the program can end on it. */
static enum answer ask_for_room(struct request *request)
{
    uint64_t notices = status->notice.serial;
    enum answer answer = request_room(request);
    if (answer == DENIED && status->notice.serial != notices) {
        print_any_notice();
        gate_pause(TIME_TO_PRINT);
    }
    return answer;
}

/* A sharer that only keeps a cap has no answer to a full card. */
static bool could_sharer_help(const struct request *request)
{
    return !status->copy.only_caps || (status->room.max_memory && !request->attempts);
}

/* The trials keep a little memory, which must not be missing from what the process was told of. */
static void make_any_trials(const struct wanted_memory *wanted)
{
    const struct gpu_terms *terms = terms_for(describe_device(wanted->device, false));
    bool is_tight = terms && status->room.figures_answered &&
                    wanted->bytes + SMALLEST_PARKED > terms->obtainable;
    if (!is_tight && make_due_trials(wanted->call, wanted->bytes))
        status->room.allowance = 0; /* it asks again, so that this is counted */
}

static int allocate(const struct wanted_memory *wanted)
{
    struct request request = {.kind = REQUEST_MEMORY, .bytes = whole_pages(wanted->bytes)};
    int result;
    do {
        bool shared = wanted->bytes && await_restart();
        if (shared)
            make_any_trials(wanted);
        gate_enter(wanted->call);
        request.device = shared && is_shared() ? describe_device(wanted->device, true) : NULL;
        const struct gpu_terms *terms = terms_for(request.device);
        shared = terms && wanted->bytes <= request.device->total_bytes;
        result = shared ? allocate_on_terms(wanted, terms, &request) : make_call(wanted->call);
        gate_leave_after_work(wanted->call);
        if (!shared || result != CUDA_ERROR_OUT_OF_MEMORY || !could_sharer_help(&request))
            break;
    } while (ask_for_room(&request) != DENIED);
    end_request(&request);
    return result;
}

static uint64_t result_of(const struct call *call)
{
    return *(const uint64_t *)call->arguments[0];
}

static void free_memory(const struct call *call)
{
    unpatched(driver.cuMemFree_v2)(result_of(call));
}

static void release_memory(const struct call *call)
{
    unpatched(driver.cuMemRelease)(result_of(call));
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
        &(struct wanted_memory){call, current_device(), call->arguments[1], PLAIN, free_memory});
}

/* cuMemAllocPitch(pointer, pitch, width, height, element) */
int on_allocate_rows(const struct call *call)
{
    uint64_t bytes, pitch = (call->arguments[2] + ROW_ALIGNMENT - 1) & -(uint64_t)ROW_ALIGNMENT;
    if (__builtin_mul_overflow(pitch, call->arguments[3], &bytes))
        bytes = UINT64_MAX;
    return allocate(&(struct wanted_memory){call, current_device(), bytes, PLAIN, free_memory});
}

/* cuMemCreate(handle, bytes, properties, flags) */
int on_create_memory(const struct call *call)
{
    const struct {
        int kind, handle_kinds, location, device;
    } *properties = (void *)call->arguments[2];
    int device = properties && properties->location == LOCATION_DEVICE ? properties->device : -1;
    return allocate(
        &(struct wanted_memory){call, device, call->arguments[1], WITH_HANDLE, release_memory});
}

/* cuMemAllocAsync(pointer, bytes, stream). The FromPool version has a pool before the stream. */
int on_allocate_from_pool(const struct call *call)
{
    return allocate(&(struct wanted_memory){call, current_device(), call->arguments[1], POOL,
                                         free_to_pool_and_trim});
}

/* The shorter description of a two-dimensional array has no depth and no flags. */
struct array_description {
    uint64_t width, height, depth;
    uint32_t format, channels, flags;
};

/* Formats with 8 and with 16 bits a channel are known. The others count as the widest. */
static uint64_t array_bytes(struct array_description array)
{
    uint32_t format = array.format;
    uint64_t bytes = format == 1 || format == 8                   ? 1
                     : format == 2 || format == 9 || format == 16 ? 2
                                                                  : 4;
    const uint64_t factors[] = {array.channels, array.width, array.height, array.depth};
    for (size_t i = 0; i < COUNT(factors); i++)
        if (__builtin_mul_overflow(bytes, factors[i] ? factors[i] : 1, &bytes))
            return 0; /* the driver refuses it */
    return array.flags & ARRAY_WITHOUT_MEMORY ? 0 : bytes;
}

static void destroy_array(const struct call *call)
{
    bool has_levels = strstr(call->name, "Mipmapped");
    (has_levels ? driver.cuMipmappedArrayDestroy : driver.cuArrayDestroy)(result_of(call));
}

static int create_array(const struct call *call, uint64_t bytes)
{
    return allocate(&(struct wanted_memory){call, current_device(), bytes, ARRAY, destroy_array});
}

/* cuArrayCreate(handle, description) */
int on_create_array(const struct call *call)
{
    const struct {
        uint64_t width, height;
        uint32_t format, channels;
    } *flat = (void *)call->arguments[1];
    if (!flat)
        return create_array(call, 0);
    struct array_description array = {flat->width,  flat->height,   0,
                                      flat->format, flat->channels, 0};
    return create_array(call, array_bytes(array));
}

/* cuArray3DCreate(handle, description) */
int on_create_3d_array(const struct call *call)
{
    const struct array_description *array = (void *)call->arguments[1];
    return create_array(call, array ? array_bytes(*array) : 0);
}

/* cuMipmappedArrayCreate(handle, description, levels). The smaller levels add a third. */
int on_create_mipmapped_array(const struct call *call)
{
    const struct array_description *array = (void *)call->arguments[1];
    uint64_t bytes = array ? array_bytes(*array) : 0;
    return create_array(call, bytes + ((uint32_t)call->arguments[2] > 1 ? bytes / 3 : 0));
}

/* The room is made first, and the call is made only once. Repeating it while room came little by
 * little has ended in a GPU fault. */
static int make_context(const struct call *call, int ordinal)
{
    struct request request = {.kind = REQUEST_CONTEXT};
    enum answer answer = NO_SHARER;
    await_sharer();
    while (answer == NO_SHARER && await_restart() && could_sharer_help(&request)) {
        gate_enter(call);
        request.device = describe_device(ordinal, true);
        gate_leave_after_work(call);
        answer = terms_for(request.device) ? ask_for_room(&request) : GRANTED;
    }
    gate_enter(call);
    int result = answer == DENIED ? CUDA_ERROR_OUT_OF_MEMORY : make_call(call);
    status->room.allowance = 0; /* the next allocation asks, so that the context is counted */
    gate_leave_after_work(call);
    end_request(&request);
    answer_nvml_if_shared();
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
