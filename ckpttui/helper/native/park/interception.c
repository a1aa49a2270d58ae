/* Stands between libcuda and the kernel module. Most ioctls are passed on and recorded. Those
 * about an allocation that is sliced or parked are carried out on its slices instead. */
#include "park.h"

#include <errno.h>
#include <stdlib.h>

/* The allocation that a thread is about to make as slices. One thread at a time may do so. */
static pthread_mutex_t slicing_mutex = PTHREAD_MUTEX_INITIALIZER;
static struct {
    _Atomic pthread_t thread;
    uint64_t bytes, slice_bytes;
    uint32_t root, handle; /* once it has been made */
} slicing;

void begin_slicing(uint64_t bytes, uint64_t slice_bytes)
{
    pthread_mutex_lock(&slicing_mutex);
    slicing.bytes = bytes;
    slicing.slice_bytes = slice_bytes;
    slicing.handle = 0;
    slicing.thread = pthread_self();
}

void end_slicing(uint64_t applications_handle)
{
    lock_records();
    struct allocation *made = find_allocation(slicing.root, slicing.handle);
    if (made)
        made->applications_handle = applications_handle;
    unlock_records(false);
    slicing.thread = 0;
    pthread_mutex_unlock(&slicing_mutex);
}

/* 0 if the allocation is to be whole. A restore slices those that were sliced before. */
static uint64_t choose_slice_bytes(const struct rm_allocation *call, struct allocation *made)
{
    if (slicing.thread == pthread_self() && !slicing.handle &&
        pages_in(call->parameters->size) == pages_in(slicing.bytes)) {
        slicing.root = call->root;
        slicing.handle = call->object;
        return slicing.slice_bytes;
    }
    if (!enabled(OPTION_GUARD) || !on_service_thread())
        return 0;
    lock_records();
    const struct allocation *before = find_checkpointed(call);
    uint64_t bytes = before ? before->slices[0].bytes : 0;
    made->applications_handle = before ? before->applications_handle : 0;
    unlock_records(false);
    return bytes;
}

static void delete_record(struct allocation *allocation)
{
    free(allocation ? allocation->slices : NULL);
    free(allocation);
}

static int allocate(ioctl_function *send, int fd, struct rm_allocation *call)
{
    struct allocation *made = malloc(sizeof *made);
    if (made)
        *made = (struct allocation){.fd = fd, .call = *call, .parameters = *call->parameters};
    if (!made || !divide(made, call->object ? choose_slice_bytes(call, made) : 0)) {
        delete_record(made);
        return send(fd, RM_ALLOC_REQUEST, call);
    }
    int result = 0;
    if (made->slice_count > 1)
        call->status = allocate_slices(made, call->parameters);
    /* Only a full card is taken for an answer. After any other, libcuda's own call decides. */
    if (made->slice_count == 1 || (call->status && call->status != STATUS_NO_MEMORY)) {
        call->status = made->call.status;
        result = send(fd, RM_ALLOC_REQUEST, call);
        made->call.object = call->object;
        divide(made, 0);
        made->slices->lacks_memory = false;
    }
    int error = errno;
    if (result != 0 || call->status) {
        delete_record(made);
    } else {
        lock_records();
        add_allocation(made);
        unlock_records(true);
    }
    errno = error;
    return result;
}

/* The allocation with that handle, if the handle does not stand for all of its memory. */
static struct allocation *find_incomplete(uint32_t root, uint32_t handle)
{
    struct allocation *found = find_allocation(root, handle);
    return found && (found->slice_count > 1 || found->slices->lacks_memory) ? found : NULL;
}

/* Returns false if the call is one for the kernel module. */
static bool carry_out_on_slices(int fd, unsigned long request, void *argument)
{
    struct uvm_map *map = argument;
    struct rm_free *release = argument;
    struct rm_control *control = argument;
    struct allocation *found;
    if (request == UVM_MAP && (found = find_incomplete(map->root, map->object))) {
        map->status = map_slices(found, fd, map);
    } else if (request == RM_FREE_REQUEST &&
               (found = find_incomplete(release->root, release->object))) {
        free_slices(found);
        release->status = 0;
    } else if (request == RM_CONTROL_REQUEST && control->parameters &&
               (control->command == CONTROL_OFFER || control->command == CONTROL_WITHDRAW) &&
               find_incomplete(control->root, control->parameters[0])) {
        control->status = 0; /* nothing is sliced on a host whose devices could take the offer */
    } else {
        return false;
    }
    return true;
}

int send_and_record(ioctl_function *send, int fd, unsigned long request, void *argument)
{
    const struct rm_allocation *call = argument;
    if (!argument || !is_adopted_process())
        return send(fd, request, argument);
    if (is_gpu_allocation(request, argument) && !call->rights &&
        call->parameters->size >= SMALLEST_PARKED)
        return allocate(send, fd, argument);
    int result = 0;
    lock_records();
    if (!carry_out_on_slices(fd, request, argument)) {
        unlock_records(false);
        result = send(fd, request, argument);
        lock_records();
    }
    int error = errno;
    unlock_records(result == 0 && note_call(fd, request, argument));
    errno = error;
    return result;
}

void interception_reset_in_child(void)
{
    slicing_mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    slicing.thread = 0;
}
