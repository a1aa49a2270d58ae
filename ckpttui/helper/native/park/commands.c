/* Carries out ckpttui's commands. The service thread waits meanwhile, so no step can overlap one.
 *
 * A park begins with the driver's lock, which waits for the GPU's work. The guard then keeps the
 * gate closed through the unlock, and for as long as any slice is parked.
 */
#include "park.h"

#include <string.h>

/* After a failed park, what has gone already gets this long to find its room again. */
#define UNDO_TIMEOUT (2000 * MILLISECOND)
/* A larger placeholder is mapped with fewer ioctls. */
#define LARGE_PLACEHOLDER (32 * MIB)

static uint64_t placeholder_bytes = PAGE_BYTES;
static bool awaits_refill; /* it was checkpointed with parked slices */

static bool has_unneeded_pages(const struct slice *slice)
{
    const struct allocation *allocation = slice->allocation;
    return allocation->pages && allocation->is_freed && !allocation->is_checkpointed;
}

static bool is_on_one_gpu(struct slice_list list)
{
    for (size_t i = 0; i < list.count; i++)
        if (memcmp(list.items[i]->allocation->mapping.gpu.uuid,
                   list.items[0]->allocation->mapping.gpu.uuid, 16))
            return fail(PARK_IMPOSSIBLE, "it uses several GPUs");
    return list.count || fail(PARK_NOT_NOW, "none of its allocations can be parked");
}

static bool enter_its_context(void)
{
    struct slice_list list;
    bool done = list_slices(is_parkable, &list) && is_on_one_gpu(list);
    uint8_t uuid[16];
    if (done)
        memmove(uuid, list.items[0]->allocation->mapping.gpu.uuid, sizeof uuid);
    end_listing();
    return done && enter_context(uuid);
}

/* An allocation's slices follow each other in the list. */
static bool keep_applications(struct slice_list *list)
{
    size_t kept = 0;
    const struct allocation *judged = NULL;
    for (size_t i = 0; i < list->count; i++) {
        struct allocation *each = list->items[i]->allocation;
        if (each != judged)
            each->seems_unused = !gpu_is_applications(each->mapping.base, each->mapping.length);
        judged = each;
        if (!each->seems_unused)
            list->items[kept++] = list->items[i];
    }
    list->count = kept;
    return is_on_one_gpu(*list);
}

static bool may_park(void)
{
    if (status->park.has_exported)
        return fail(PARK_IMPOSSIBLE, "it shares GPU memory with another process or device");
    if (graph_captures)
        return fail(PARK_NOT_NOW, "it is capturing a graph");
    if (awaits_refill)
        return fail(PARK_NOT_NOW, "its data has not come back since its restore");
    return guard_is_holding() || fail(PARK_NOT_NOW, "the guard did not hold its work");
}

static bool is_parked_whole(const struct slice *slice)
{
    return is_parked(slice) && slice->lacks_memory && slice->allocation->slice_count == 1 &&
           slice->bytes > 2 * gpu_slice_bytes();
}

/* An allocation that was made before a sharer came, or by a first restore, comes back as slices. */
static void slice_parked_allocations(void)
{
    struct slice_list list;
    list_slices(is_parked_whole, &list);
    for (size_t i = 0; i < list.count && wants_slices(list.items[i]->bytes); i++) {
        struct allocation *each = list.items[i]->allocation;
        uint64_t handle = gpu_applications_handle(each->mapping.base);
        lock_records();
        each->applications_handle = handle;
        divide(each, gpu_slice_bytes());
        unlock_records(false);
    }
    end_listing();
}

/* After a restore, the memory is another allocation's. A pool may have given it back since. */
static void leave_out_unused(struct slice_list *list)
{
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        struct slice *slice = list->items[i];
        const struct allocation *allocation = slice->allocation;
        uint64_t base = slice->address - slice->offset;
        if (allocation->is_checkpointed && !gpu_is_applications(base, allocation->parameters.size))
            slice->is_parked = false;
        else
            list->items[kept++] = slice;
    }
    list->count = kept;
}

static void count_zeros(void)
{
    struct slice_list list;
    size_t count = 0;
    if (problem.result != PARK_DONE)
        return;
    list_slices(is_parkable, &list);
    for (size_t i = 0; i < list.count; i++)
        if (list.items[i]->address && list.items[i]->allocation->pages) /* it has been digested */
            count += pages_of_zeros(part_of(list, i, i + 1));
    end_listing();
    problem.result = PARK_DONE; /* a count of 0 does no harm */
    status->copy.zero_bytes = count * PAGE_BYTES;
}

/* The driver clears freed memory on the copy engine that also brings data in. In a switch of mostly
 * zeros that takes long, so a kernel copies the data meanwhile. */
static void unpark(void *argument)
{
    uint64_t timeout = *(uint64_t *)argument; /* 0 unless another process is making the room */
    struct slice_list list;
    if (!status->park.parked_bytes || !enter_context(NULL) ||
        (awaits_refill && !gpu_settle_pools()))
        return;
    if (list_slices(is_parked, &list)) {
        leave_out_unused(&list);
        bring_back(list, timeout, timeout && is_mostly_zeros(list));
    }
    end_listing();
    count_zeros();
}

/* With 0 bytes, this only brings the host copy up to date. */
static void park(void *argument)
{
    uint64_t bytes = *(uint64_t *)argument, ahead = status->copy.ahead_bytes;
    bool was_running = !status->park.parked_bytes;
    if (!may_park() || !enter_its_context() || !gpu_settle_pools() || !pass_trials() ||
        !discard_pages_where(has_unneeded_pages))
        return;
    struct slice_list list;
    bool done = list_slices(is_parkable, &list) && keep_applications(&list) &&
                park_first_zeros(&list, &bytes) && survey(list) &&
                copy_out(choose(list, bytes ? bytes : ahead ? ahead : UINT64_MAX), bytes > 0);
    end_listing();
    if (done) {
        slice_parked_allocations();
        count_zeros();
    } else if (was_running) {
        struct problem cause = problem;
        problem.result = PARK_DONE;
        unpark(&(uint64_t){UNDO_TIMEOUT});
        problem = cause;
    }
}

/* While the process is frozen no CUDA call can be made, and none is needed unless pins are left. */
static bool can_unpin(void)
{
    return !host_copy_is_pinned() ||
           (guard_sees_running() && !graph_captures && enter_context(NULL));
}

static void drop_copy(void *unused)
{
    (void)unused;
    if (status->park.parked_bytes || !can_unpin() || !discard_pages_where(has_pages))
        return;
    host_copy_shrink(0, false);
    spill_close_if_empty();
}

static void shrink_copy(void *keep)
{
    if (can_unpin() && discard_pages_where(has_unneeded_pages))
        host_copy_shrink(*(uint64_t *)keep, true);
}

static void write_copy(void *bytes)
{
    if (discard_pages_where(has_unneeded_pages))
        host_copy_write(*(uint64_t *)bytes);
}

static void publish(struct problem found)
{
    memmove(status->park_problem, found.text, sizeof found.text);
    status->park.result = found.result;
}

static bool has_copy(void)
{
    return status->park.copy_bytes || status->copy.copy_fd;
}

/* A restored process needs no room, and its copy belongs to allocations that no longer exist. */
static struct problem bring_data_back(uint64_t timeout)
{
    if (awaits_refill)
        status->copy.keep_bytes = 0;
    struct problem found = run_on_worker(unpark, &timeout);
    if (awaits_refill && !status->park.parked_bytes) {
        awaits_refill = false;
        forget_checkpointed();
        run_on_worker(drop_copy, NULL);
    }
    return found;
}

void park_run(enum command command, uint64_t argument)
{
    struct problem found = {PARK_NOT_NOW, "it is frozen"};
    if (command == COMMAND_DROP_COPY)
        found = run_on_worker(drop_copy, NULL);
    else if (command == COMMAND_SHRINK_COPY)
        found = run_on_worker(shrink_copy, &argument);
    else if (command == COMMAND_WRITE_COPY)
        found = run_on_worker(write_copy, &argument);
    else if (command == COMMAND_UNPARK && guard_sees_running())
        found = bring_data_back(argument);
    else if (command == COMMAND_PARK && guard_sees_running())
        found = run_on_worker(park, &argument);
    publish(found);
    if (found.result == PARK_IMPOSSIBLE && command == COMMAND_PARK)
        memmove(status->park_obstacle, found.text, sizeof found.text);
    guard_hold(status->park.parked_bytes > 0);
}

/* Only the parked pages are kept. The driver would pin them all again in its restore. */
static void prepare_parked_for_checkpoint(void *unused)
{
    (void)unused;
    if (!enter_context(NULL) || !discard_pages_where(has_unneeded_pages))
        return;
    bool is_roomy = gpu_free_bytes() >= LARGE_PLACEHOLDER + 2 * LEAST_FREE;
    placeholder_bytes = is_roomy ? LARGE_PLACEHOLDER : PAGE_BYTES;
    host_copy_shrink(0, false);
    spill_close_if_empty();
    host_copy_unpin(true);
}

/* A checkpoint needs the host memory, so the copy is given back before any lock but a park's. */
bool park_before_lock(void)
{
    if (status->park.parked_bytes)
        return run_on_worker(prepare_parked_for_checkpoint, NULL).result == PARK_DONE;
    if (has_copy() && !status->park.is_coming)
        run_on_worker(drop_copy, NULL);
    return true;
}

bool park_before_checkpoint(void)
{
    begin_checkpoint();
    return !status->park.parked_bytes || map_placeholder(placeholder_bytes);
}

/* Whichever tool thaws a process that was frozen while parked, its data follows at once. */
void park_between_messages(void)
{
    static bool has_tried_refill;
    bool is_frozen = guard_sees_checkpoint();
    end_checkpoint();
    remove_placeholder(is_frozen);
    if (!guard_watches_a_context())
        forget_allocations();
    if (is_frozen) {
        awaits_refill = status->park.parked_bytes;
        status->copy.zero_bytes = 0;
        has_tried_refill = false;
        status->copy.was_checkpointed = true;
        if (status->copy.has_exported_handle)
            status->park.has_exported = true;
    } else if (guard_sees_running() && awaits_refill && !has_tried_refill) {
        has_tried_refill = true;
        park_run(COMMAND_UNPARK, 0);
    } else if (guard_sees_running()) {
        forget_checkpointed();
    }
}

void park_reset_in_child(void)
{
    records_reset_in_child();
    interception_reset_in_child();
    remove_placeholder(true);
    spill_reset_in_child();
    host_copy_reset_in_child();
    gpu_reset_in_child();
    worker_reset_in_child();
    graph_captures = 0;
    awaits_refill = false;
}
