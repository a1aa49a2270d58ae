/* Keeps a record of each large allocation, from the ioctls that libcuda sends.
 *
 * An allocation that any ioctl names, other than the two that make and map it, is left alone, since
 * repeating those two would not bring back whatever that one did.
 */
#include "park.h"

#include <stdlib.h>
#include <string.h>

/* libcuda does not say how long an allocation's parameters are. The farthest handle that is known,
 * in those of a fabric's memory, ends within this many bytes. */
#define PARAMETERS_SEARCHED 48

/* The first four only ask about memory. The driver's own restore does not repeat the last two. */
static const uint32_t harmless_controls[] = {0x000D01, 0x000D02,      0x410103,
                                             0x410110, CONTROL_OFFER, CONTROL_WITHDRAW};

/* Addresses that can be mapped in parts, and are freed together. */
struct range {
    struct range *next;
    uint64_t base, length;
};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct allocation *allocations;
static struct range *ranges;
static uint32_t lowest_handle = UINT32_MAX, highest_handle;
static bool is_checkpointing, has_checkpointed;
static bool is_listing; /* meanwhile no record is deleted */
static struct slice **listed;
static size_t listed_capacity;

#define FOR_EACH(each)                                                 \
    for (struct allocation *each = allocations; each; each = each->next) \
        if (!each->is_freed)

bool is_parkable(const struct slice *slice)
{
    const struct allocation *allocation = slice->allocation;
    return !allocation->is_freed && !allocation->is_left_alone && !slice->is_parked &&
           allocation->mapping.length && !allocation->second_mapping.length;
}

bool is_parked(const struct slice *slice)
{
    return slice->is_parked && (!slice->allocation->is_freed || slice->allocation->is_checkpointed);
}

static bool has_parked_slice(const struct allocation *allocation)
{
    FOR_EACH_SLICE(slice, allocation)
        if (is_parked(slice))
            return true;
    return false;
}

/* This also deletes the records that are no longer needed. During a listing it must not read
 * `pages`, which the worker changes without the lock. */
static void publish(void)
{
    uint64_t parkable = 0, parked = 0, sliced = 0;
    for (struct allocation **link = &allocations, *each; (each = *link);) {
        if (!is_listing && each->is_freed && !each->is_checkpointed && !each->pages) {
            *link = each->next;
            free(each->slices);
            free(each);
            continue;
        }
        FOR_EACH_SLICE(slice, each) {
            uint64_t bytes = pages_in(slice->bytes) * PAGE_BYTES;
            parkable += is_parkable(slice) && !each->seems_unused ? bytes : 0;
            parked += is_parked(slice) ? bytes : 0;
            sliced += each->slice_count > 1 && !each->is_freed ? bytes : 0;
        }
        link = &each->next;
    }
    status->park.parkable_bytes = parkable;
    status->park.parked_bytes = parked;
    status->copy.sliced_bytes = sliced;
}

void lock_records(void)
{
    pthread_mutex_lock(&mutex);
}

void unlock_records(bool has_changed)
{
    if (has_changed)
        publish();
    pthread_mutex_unlock(&mutex);
}

struct allocation *find_allocation(uint32_t root, uint32_t handle)
{
    if (handle >= lowest_handle && handle <= highest_handle)
        FOR_EACH(each)
            if (each->call.object == handle && each->call.root == root)
                return each;
    return NULL;
}

/* A restore gives each object its old handle, under a new root. */
const struct allocation *find_checkpointed(const struct rm_allocation *call)
{
    for (const struct allocation *each = allocations; each; each = each->next)
        if (each->is_checkpointed && each->slice_count > 1 && each->call.object == call->object &&
            each->parameters.size == call->parameters->size)
            return each;
    return NULL;
}

static void mark_freed(struct allocation *allocation, bool by_checkpoint)
{
    if (by_checkpoint && (allocation->slice_count > 1 || has_parked_slice(allocation)))
        has_checkpointed = allocation->is_checkpointed = true;
    /* Nothing would tell which of the restored allocations it is. */
    if (by_checkpoint && allocation->is_exported)
        status->park.has_exported = true;
    allocation->is_freed = true;
}

static bool note_free(uint32_t root, uint32_t handle)
{
    bool found = false;
    FOR_EACH(each)
        if (each->call.root == root &&
            (handle == each->call.object || handle == each->call.parent || handle == root)) {
            mark_freed(each, is_checkpointing);
            found = true;
        }
    return found;
}

void add_allocation(struct allocation *allocation)
{
    uint32_t handle = allocation->call.object;
    note_free(allocation->call.root, handle);
    allocation->next = allocations;
    allocations = allocation;
    lowest_handle = handle < lowest_handle ? handle : lowest_handle;
    highest_handle = handle > highest_handle ? handle : highest_handle;
}

/* Returns false if only a part of the mapping has ended. */
static bool end_mapping_within(struct mapping *mapping, uint64_t base, uint64_t length)
{
    if (mapping->base >= base + length || mapping->base + mapping->length <= base)
        return true;
    bool is_whole = mapping->base >= base && mapping->base + mapping->length <= base + length;
    *mapping = (struct mapping){0};
    return is_whole;
}

static bool note_unmap(uint64_t base, uint64_t length)
{
    FOR_EACH(each) {
        each->is_left_alone |= !end_mapping_within(&each->mapping, base, length);
        each->is_left_alone |= !end_mapping_within(&each->second_mapping, base, length);
        if (!each->mapping.length) {
            each->mapping = each->second_mapping;
            each->second_mapping = (struct mapping){0};
        }
    }
    return true;
}

/* Returns the length of the range that began there, or 0. */
static uint64_t delete_range(uint64_t base)
{
    for (struct range **link = &ranges, *each; (each = *link); link = &each->next) {
        if (each->base == base) {
            uint64_t length = each->length;
            *link = each->next;
            free(each);
            return length;
        }
    }
    return 0;
}

static bool note_range(const struct uvm_range *call)
{
    delete_range(call->base);
    struct range *made = call->length >= SMALLEST_PARKED ? malloc(sizeof *made) : NULL;
    if (made) {
        *made = (struct range){ranges, call->base, call->length};
        ranges = made;
    }
    return false;
}

/* From driver 590 on, the call has no length. Of a range that was not seen being made, only the
 * mapping at its start is known to have ended. */
static bool note_range_freed(uint64_t base)
{
    uint64_t length = delete_range(base);
    FOR_EACH(each) {
        if (!length && each->mapping.base == base)
            length = each->mapping.length;
        if (!length && each->second_mapping.base == base)
            length = each->second_mapping.length;
    }
    return length && note_unmap(base, length);
}

/* A mapping replaces whatever that GPU had at its addresses. */
static bool note_map(int fd, const struct uvm_map *call)
{
    struct allocation *mapped = find_allocation(call->root, call->object);
    const struct uvm_gpu *gpu = &call->gpus[0];
    if (mapped && mapped->mapping.length && memcmp(gpu->uuid, mapped->mapping.gpu.uuid, 16))
        mapped->is_left_alone = true;
    note_unmap(call->base, call->length);
    if (!mapped)
        return true;
    mapped->was_mapped = true;
    mapped->is_left_alone |= call->gpu_count != 1 || call->offset || gpu->access == UVM_READ_ONLY ||
                             call->length != pages_in(mapped->parameters.size) * PAGE_BYTES ||
                             mapped->second_mapping.length;
    *(mapped->mapping.length ? &mapped->second_mapping : &mapped->mapping) =
        (struct mapping){call->base, call->length, *gpu, fd, call->control_fd};
    return true;
}

/* Any word may be a handle. One that only looks like a handle costs a freeze, and no more. */
__attribute__((no_sanitize("address"))) static bool note_other_use(const uint32_t *words,
                                                                   size_t bytes)
{
    bool found = false;
    for (size_t i = 0; words && i < bytes / sizeof *words; i++)
        if (words[i] >= lowest_handle && words[i] <= highest_handle)
            FOR_EACH(each)
                if (each->call.object == words[i])
                    found = each->is_left_alone = true;
    return found;
}

static bool note_control(const struct rm_control *call)
{
    for (size_t i = 0; i < COUNT(harmless_controls); i++)
        if (call->command == harmless_controls[i])
            return false;
    bool names_one = note_other_use(&call->object, sizeof call->object);
    return note_other_use(call->status ? NULL : call->parameters, call->parameter_bytes) ||
           names_one;
}

/* The search ends with the page that the parameters begin in, since they may be shorter. */
static bool note_other_allocation(const struct rm_allocation *call)
{
    size_t bytes = call->parameter_bytes;
    size_t readable = SMALL_PAGE - (uintptr_t)call->parameters % SMALL_PAGE;
    if (!bytes)
        bytes = readable < PARAMETERS_SEARCHED ? readable : PARAMETERS_SEARCHED;
    bool is_under_one = note_other_use(&call->parent, sizeof call->parent);
    return note_other_use(call->status ? NULL : (const void *)call->parameters, bytes) ||
           is_under_one;
}

bool note_call(int fd, unsigned long request, const void *argument)
{
    const struct uvm_map *map = argument;
    const struct uvm_range *range = argument;
    const struct rm_free *freed = argument;
    if (request == UVM_MAP)
        return map->status ? note_unmap(map->base, map->length) : note_map(fd, map);
    if (request == UVM_MAKE_RANGE)
        return note_range(range);
    if (request == UVM_UNMAP)
        return note_unmap(range->base, range->length);
    if (request == UVM_FREE_RANGE)
        return note_range_freed(*(const uint64_t *)argument);
    if (request == RM_FREE_REQUEST)
        return note_free(freed->root, freed->object);
    if (request == RM_CONTROL_REQUEST)
        return note_control(argument);
    if (request == RM_ALLOC_REQUEST)
        return note_other_allocation(argument);
    return _IOC_TYPE(request) == RM_IOCTL && note_other_use(argument, _IOC_SIZE(request));
}

void each_allocation(void (*visit)(struct allocation *, void *), void *argument)
{
    lock_records();
    FOR_EACH(each)
        visit(each, argument);
    unlock_records(true);
}

void begin_checkpoint(void)
{
    lock_records();
    is_checkpointing = true;
    unlock_records(false);
}

void end_checkpoint(void)
{
    lock_records();
    is_checkpointing = false;
    unlock_records(false);
}

void forget_allocations(void)
{
    lock_records();
    FOR_EACH(each)
        mark_freed(each, true);
    while (ranges)
        delete_range(ranges->base);
    unlock_records(true);
}

void forget_checkpointed(void)
{
    lock_records();
    bool had_any = has_checkpointed;
    has_checkpointed = false;
    for (struct allocation *each = allocations; each && had_any; each = each->next) {
        each->is_checkpointed = each->is_checkpointed && has_parked_slice(each);
        has_checkpointed |= each->is_checkpointed;
    }
    unlock_records(had_any);
}

bool list_slices(bool (*is_wanted)(const struct slice *), struct slice_list *list)
{
    size_t most = 0, count = 0;
    lock_records();
    /* No slice is smaller than two pages, however an allocation is divided later. */
    for (struct allocation *each = allocations; each; each = each->next)
        most += pages_in(each->parameters.size) / 2 + 1;
    struct slice **longer = most > listed_capacity ? realloc(listed, most * sizeof *listed) : NULL;
    if (longer)
        listed = longer, listed_capacity = most;
    for (struct allocation *each = allocations; each; each = each->next)
        FOR_EACH_SLICE(slice, each)
            if (is_wanted(slice) && count++ < listed_capacity)
                listed[count - 1] = slice;
    is_listing = true;
    unlock_records(false);
    bool fits = count <= listed_capacity;
    *list = (struct slice_list){listed, fits ? count : 0};
    return fits || fail(PARK_NOT_NOW, "it is out of host memory");
}

void end_listing(void)
{
    lock_records();
    is_listing = false;
    unlock_records(true);
}

/* Another thread may have been changing the records, so they are not even freed. */
void records_reset_in_child(void)
{
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    allocations = NULL;
    ranges = NULL;
    listed = NULL;
    listed_capacity = 0;
    is_listing = is_checkpointing = has_checkpointed = false;
}
