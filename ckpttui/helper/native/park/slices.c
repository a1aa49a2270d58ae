/* Sends the ioctls that make, map and free an allocation's slices. */
#include "park.h"

#include <stdlib.h>
#include <string.h>

#define STATUS_CALL_FAILED 0xFFFF
/* libcuda counts its own handles up from 0x5C000000. */
#define FIRST_OWN_HANDLE 0x7A000000
#define OWN_HANDLES 0x1000000

static ioctl_function *send_to_driver;

static struct {
    struct allocation owner; /* says under which root and parent it was made */
    struct slice memory;
} placeholder;

void send_own_ioctls_to(ioctl_function *send)
{
    send_to_driver = send;
}

/* Returns 0, or the driver's status. */
static uint32_t send_own(int fd, unsigned long request, void *argument, const uint32_t *outcome)
{
    return send_to_driver(fd, request, argument) == 0 ? *outcome : STATUS_CALL_FAILED;
}

static uint32_t new_handle(void)
{
    static _Atomic uint32_t count;
    return FIRST_OWN_HANDLE + count++ % OWN_HANDLES;
}

static uint64_t mapped_bytes(const struct slice *slice)
{
    return pages_in(slice->bytes) * PAGE_BYTES;
}

/* The last slice takes the remainder, so that none is tiny. */
bool divide(struct allocation *allocation, uint64_t slice_bytes)
{
    uint64_t size = allocation->parameters.size;
    size_t count = slice_bytes && size > slice_bytes ? size / slice_bytes : 1;
    struct slice *slices = allocation->slices;
    if (count > allocation->slice_count && !(slices = realloc(slices, count * sizeof *slices)))
        return false;
    const struct slice before = allocation->slice_count ? slices[0] : (struct slice){0};
    for (size_t i = 0; i < count; i++) {
        uint64_t offset = i * slice_bytes;
        slices[i] = (struct slice){.allocation = allocation,
                                   .handle = i ? new_handle() : allocation->call.object,
                                   .offset = offset,
                                   .bytes = i + 1 < count ? slice_bytes : size - offset,
                                   .address = before.address + offset,
                                   .is_parked = before.is_parked,
                                   .lacks_memory = true,
                                   .lacks_mapping = before.lacks_mapping};
    }
    allocation->slices = slices;
    allocation->slice_count = count;
    return true;
}

static uint32_t take_memory(struct slice *slice, struct video_memory *parameters)
{
    const struct allocation *allocation = slice->allocation;
    struct rm_allocation call = allocation->call;
    *parameters = allocation->parameters;
    parameters->size = slice->bytes;
    call.object = slice->handle;
    call.parameters = parameters;
    uint32_t error = send_own(allocation->fd, RM_ALLOC_REQUEST, &call, &call.status);
    slice->lacks_memory = error;
    return error;
}

static uint32_t free_memory(struct slice *slice)
{
    const struct allocation *allocation = slice->allocation;
    struct rm_free call = {allocation->call.root, allocation->call.parent, slice->handle, 0};
    uint32_t error = send_own(allocation->fd, RM_FREE_REQUEST, &call, &call.status);
    slice->lacks_memory = !error;
    return error;
}

uint32_t allocate_slices(struct allocation *allocation, struct video_memory *answer)
{
    struct video_memory parameters;
    FOR_EACH_SLICE(slice, allocation) {
        uint32_t error = take_memory(slice, slice->offset ? &parameters : answer);
        if (error) {
            free_slices(allocation);
            *answer = allocation->parameters;
            return error;
        }
    }
    answer->size = pages_in(allocation->parameters.size) * PAGE_BYTES;
    answer->limit = answer->size - 1;
    return 0;
}

void free_slices(struct allocation *allocation)
{
    FOR_EACH_SLICE(slice, allocation)
        if (!slice->lacks_memory)
            free_memory(slice);
}

/* `call` says how to map. A placeholder is repeated as often as it takes. */
static uint32_t map_part(const struct slice *slice, int fd, struct uvm_map *call, uint64_t base,
                         uint64_t offset, uint64_t length)
{
    if (slice->lacks_memory) {
        slice = &placeholder.memory;
        offset = 0;
    }
    uint32_t error = slice->handle ? 0 : STATUS_CALL_FAILED;
    for (uint64_t at = 0; at < length && !error; at += mapped_bytes(slice)) {
        call->base = base + at;
        call->length = length - at < mapped_bytes(slice) ? length - at : mapped_bytes(slice);
        call->offset = offset;
        call->object = slice->handle;
        error = send_own(fd, UVM_MAP, call, &call->status);
    }
    return error;
}

uint32_t map_slices(const struct allocation *allocation, int fd, const struct uvm_map *call)
{
    struct uvm_map part = *call;
    uint64_t at = call->offset, end = call->offset + call->length;
    FOR_EACH_SLICE(slice, allocation) {
        uint64_t slice_end = slice->offset + mapped_bytes(slice);
        uint64_t until = end < slice_end ? end : slice_end;
        if (at >= until)
            continue;
        uint32_t error = map_part(slice, fd, &part, call->base + at - call->offset,
                                  at - slice->offset, until - at);
        if (error)
            return error;
        at = until;
    }
    return at == end ? 0 : STATUS_CALL_FAILED;
}

static uint32_t map_in_place(const struct slice *slice)
{
    const struct mapping *mapping = &slice->allocation->mapping;
    struct uvm_map call = {.gpus = {mapping->gpu},
                           .gpu_count = 1,
                           .control_fd = mapping->control_fd,
                           .root = slice->allocation->call.root};
    return map_part(slice, mapping->fd, &call, slice->address, 0, mapped_bytes(slice));
}

static uint32_t unmap(const struct slice *slice)
{
    const struct mapping *mapping = &slice->allocation->mapping;
    struct uvm_unmap call = {slice->address, mapped_bytes(slice), {0}, 0, 0};
    memmove(call.uuid, mapping->gpu.uuid, sizeof call.uuid);
    return send_own(mapping->fd, UVM_UNMAP, &call, &call.status);
}

bool unmap_slice(struct slice *slice)
{
    /* An unmap that fails may have done a part of its work, so it is repeated all the same. */
    slice->is_parked = slice->lacks_mapping = true;
    uint32_t error = unmap(slice);
    return !error ||
           fail(PARK_IMPOSSIBLE, "the driver did not unmap an allocation (status %#x)", error);
}

bool free_slice(struct slice *slice)
{
    uint32_t error = free_memory(slice);
    return !error ||
           fail(PARK_IMPOSSIBLE, "the driver did not free an allocation (status %#x)", error);
}

uint32_t redo_slice(struct slice *slice)
{
    uint32_t error;
    if (slice->lacks_memory && (error = take_memory(slice, &(struct video_memory){0})))
        return error;
    if (slice->lacks_mapping && (error = map_in_place(slice)))
        return error;
    slice->lacks_mapping = false;
    return 0;
}

/* `result` points to the first error. A slice that has its memory back is mapped as it is. */
static void cover_parked_slices(struct allocation *allocation, void *result)
{
    uint32_t *error = result;
    FOR_EACH_SLICE(slice, allocation) {
        if (*error || !slice->lacks_mapping || has_gone(slice))
            continue;
        if (!placeholder.memory.handle) {
            placeholder.owner = *allocation;
            placeholder.memory.allocation = &placeholder.owner;
            placeholder.memory.handle = new_handle();
            *error = take_memory(&placeholder.memory, &(struct video_memory){0});
        }
        *error = *error ? *error : map_in_place(slice);
    }
}

static void uncover_parked_slices(struct allocation *allocation, void *unused)
{
    (void)unused;
    FOR_EACH_SLICE(slice, allocation)
        if (slice->lacks_mapping && !has_gone(slice))
            unmap(slice);
}

bool map_placeholder(uint64_t bytes)
{
    uint32_t error = 0;
    placeholder.memory.bytes = bytes;
    each_allocation(cover_parked_slices, &error);
    return !error;
}

void remove_placeholder(bool is_gone)
{
    if (placeholder.memory.handle && !placeholder.memory.lacks_memory && !is_gone) {
        each_allocation(uncover_parked_slices, NULL);
        free_memory(&placeholder.memory);
    }
    placeholder.memory.handle = 0;
}
