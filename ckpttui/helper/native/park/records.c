/* Records the ioctls that make and map each large allocation, and undoes and repeats them.
 *
 * An allocation that any other ioctl names is left alone, since repeating these two would not bring
 * back whatever that one did.
 */
#include "park.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define RM_ALLOC_REQUEST _IOWR(RM_IOCTL, RM_ALLOC, struct rm_allocation)
#define RM_FREE_REQUEST _IOWR(RM_IOCTL, RM_FREE, struct rm_free)
#define STATUS_CALL_FAILED 0xFFFF

/* The first four only ask about memory. With the last two, libcuda offers every cuMemAlloc to other
 * devices, and withdraws it. The driver's own restore does not repeat that offer either. */
static const uint32_t harmless_controls[] = {0x000D01, 0x000D02,   0x410103,
                                             0x410110, 0x503C0104, 0x503C0105};

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct allocation *allocations;
static unsigned listings; /* while there is one, no record is deleted */
static uint32_t lowest_handle = UINT32_MAX, highest_handle;
static ioctl_function *send_to_driver;

#define FOR_EACH(each)                                                 \
    for (struct allocation *each = allocations; each; each = each->next) \
        if (!each->is_freed)

bool is_parkable(const struct allocation *allocation)
{
    return !allocation->is_freed && !allocation->is_left_alone && !allocation->is_parked &&
           allocation->mapping.length && !allocation->second_mapping.length;
}

/* This also deletes the records that are no longer needed. During a listing it must not read
 * `pages`, which the listing's holder changes without the mutex. */
static void publish(void)
{
    uint64_t parkable = 0, parked = 0;
    for (struct allocation **link = &allocations, *each; (each = *link);) {
        if (!listings && each->is_freed && !each->pages) {
            *link = each->next;
            free(each);
            continue;
        }
        parkable += is_parkable(each) ? each->mapping.length : 0;
        parked += each->is_parked && !each->is_freed ? each->mapping.length : 0;
        link = &each->next;
    }
    status->park.parkable_bytes = parkable;
    status->park.parked_bytes = parked;
}

static struct allocation *find(uint32_t root, uint32_t handle)
{
    if (handle >= lowest_handle && handle <= highest_handle)
        FOR_EACH(each)
            if (each->call.object == handle && each->call.root == root)
                return each;
    return NULL;
}

static bool note_free(uint32_t root, uint32_t handle)
{
    bool found = false;
    FOR_EACH(each)
        if (each->call.root == root &&
            (handle == each->call.object || handle == each->call.parent || handle == root))
            found = each->is_freed = true;
    return found;
}

static bool note_allocation(int fd, const struct allocation *asked, uint32_t handle)
{
    note_free(asked->call.root, handle);
    struct allocation *made = malloc(sizeof *made);
    if (!made)
        return true;
    *made = *asked;
    made->fd = fd;
    made->call.object = handle;
    made->next = allocations;
    allocations = made;
    lowest_handle = handle < lowest_handle ? handle : lowest_handle;
    highest_handle = handle > highest_handle ? handle : highest_handle;
    return true;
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

/* A mapping replaces whatever that GPU had at its addresses. */
static bool note_map(int fd, const struct uvm_map *call)
{
    struct allocation *mapped = find(call->root, call->object);
    const struct uvm_gpu *gpu = &call->gpus[0];
    if (mapped && mapped->mapping.length && memcmp(gpu->uuid, mapped->mapping.gpu.uuid, 16))
        mapped->is_left_alone = true;
    note_unmap(call->base, call->length);
    if (!mapped)
        return true;
    mapped->is_left_alone |= call->gpu_count != 1 || call->offset || gpu->access == UVM_READ_ONLY ||
                             call->length != page_count(mapped) * PAGE_BYTES ||
                             mapped->second_mapping.length;
    *(mapped->mapping.length ? &mapped->second_mapping : &mapped->mapping) =
        (struct mapping){call->base, call->length, *gpu, fd, call->control_fd};
    return true;
}

/* Any word may be a handle. One that only looks like a handle costs a freeze, and no more. */
static bool note_other_use(const uint32_t *words, size_t bytes)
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
    return note_other_use(call->status ? NULL : call->parameters, call->parameter_bytes) || names_one;
}

/* Returns whether a record may have changed. */
static bool note_call(int fd, unsigned long request, const void *argument)
{
    const struct uvm_map *map = argument;
    const struct uvm_unmap *unmap = argument;
    const struct rm_free *freed = argument;
    if (request == UVM_MAP)
        return map->status ? note_unmap(map->base, map->length) : note_map(fd, map);
    if (request == UVM_UNMAP || request == UVM_FREE_RANGE)
        return note_unmap(unmap->base, unmap->length ? unmap->length : 1);
    if (request == RM_FREE_REQUEST)
        return note_free(freed->root, freed->object);
    if (is_rm_call(request, RM_CONTROL) && _IOC_SIZE(request) == sizeof(struct rm_control))
        return note_control(argument);
    return _IOC_TYPE(request) == RM_IOCTL && note_other_use(argument, _IOC_SIZE(request));
}

int send_and_record(ioctl_function *send, int fd, unsigned long request, void *argument)
{
    const struct rm_allocation *call = argument;
    struct allocation asked = {0};
    bool is_large = is_gpu_allocation(request, argument) && !call->rights &&
                    call->parameters->size >= SMALLEST_PARKED;
    if (is_large) {
        asked.call = *call;
        asked.parameters = *call->parameters;
    }
    int result = send(fd, request, argument), error = errno;
    if (result != 0 || !argument || !is_adopted_process())
        return result;
    pthread_mutex_lock(&mutex);
    if (is_large ? !call->status && note_allocation(fd, &asked, call->object)
                 : note_call(fd, request, argument))
        publish();
    pthread_mutex_unlock(&mutex);
    errno = error;
    return result;
}

void send_own_ioctls_to(ioctl_function *send)
{
    send_to_driver = send;
}

void forget_allocations(void)
{
    pthread_mutex_lock(&mutex);
    FOR_EACH(each)
        each->is_freed = true;
    publish();
    pthread_mutex_unlock(&mutex);
}

struct allocation_list list_allocations(bool (*is_wanted)(const struct allocation *))
{
    struct allocation_list list = {NULL, 0};
    size_t room = 1;
    pthread_mutex_lock(&mutex);
    for (struct allocation *each = allocations; each; each = each->next)
        room++;
    list.items = calloc(room, sizeof *list.items);
    for (struct allocation *each = allocations; each && list.items; each = each->next)
        if (is_wanted(each))
            list.items[list.count++] = each;
    listings++;
    pthread_mutex_unlock(&mutex);
    return list;
}

void end_listing(struct allocation_list list)
{
    free(list.items);
    pthread_mutex_lock(&mutex);
    listings--;
    publish();
    pthread_mutex_unlock(&mutex);
}

/* Returns 0, or the driver's status. */
static uint32_t send_own(int fd, unsigned long request, void *argument, const uint32_t *outcome)
{
    return send_to_driver(fd, request, argument) == 0 ? *outcome : STATUS_CALL_FAILED;
}

bool undo_allocation(struct allocation *allocation)
{
    const struct mapping *mapping = &allocation->mapping;
    const struct rm_allocation *made = &allocation->call;
    struct uvm_unmap unmap = {mapping->base, mapping->length, {0}, 0, 0};
    struct rm_free release = {made->root, made->parent, made->object, 0};
    memmove(unmap.uuid, mapping->gpu.uuid, sizeof unmap.uuid);
    uint32_t error;
    /* An unmap that fails may have done a part of its work, so it is repeated all the same. */
    allocation->is_parked = allocation->lacks_mapping = true;
    if ((error = send_own(mapping->fd, UVM_UNMAP, &unmap, &unmap.status)))
        return fail(PARK_IMPOSSIBLE, "the driver did not unmap an allocation (status %#x)", error);
    if ((error = send_own(allocation->fd, RM_FREE_REQUEST, &release, &release.status)))
        return fail(PARK_IMPOSSIBLE, "the driver did not free an allocation (status %#x)", error);
    return allocation->lacks_memory = true;
}

uint32_t redo_allocation(struct allocation *allocation)
{
    const struct mapping *mapping = &allocation->mapping;
    struct video_memory parameters = allocation->parameters;
    struct rm_allocation call = allocation->call;
    struct uvm_map map = {mapping->base,       mapping->length, 0,           {mapping->gpu}, 1,
                          mapping->control_fd, call.root,       call.object, 0};
    call.parameters = &parameters;
    uint32_t error;
    if (allocation->lacks_memory &&
        (error = send_own(allocation->fd, RM_ALLOC_REQUEST, &call, &call.status)))
        return error;
    allocation->lacks_memory = false;
    if (allocation->lacks_mapping && (error = send_own(mapping->fd, UVM_MAP, &map, &map.status)))
        return error;
    allocation->lacks_mapping = false;
    return 0;
}

/* Another thread may have been changing the records, so they are not even freed. */
void allocations_reset_in_child(void)
{
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    allocations = NULL;
    listings = 0;
}
