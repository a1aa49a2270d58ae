/* Carries out ckpttui's commands. The service thread waits meanwhile, so no step can overlap one.
 *
 * A park begins with the driver's lock, which waits for the GPU's work. The guard then keeps the
 * gate closed through the unlock, and for as long as any allocation is parked.
 */
#include "park.h"

#include <stdlib.h>
#include <string.h>

/* After a failed park, what has gone already gets this long to find its room again. */
#define UNDO_TIMEOUT (2000 * MILLISECOND)

struct order {
    enum command command;
    uint64_t argument;
};

static bool has_pages(const struct allocation *allocation)
{
    return allocation->pages;
}

static bool has_unneeded_pages(const struct allocation *allocation)
{
    return allocation->pages && allocation->is_freed;
}

static bool is_parked(const struct allocation *allocation)
{
    return allocation->is_parked && !allocation->is_freed;
}

static bool is_listed(struct allocation_list list)
{
    return list.items || fail(PARK_NOT_NOW, "it is out of host memory");
}

static bool discard_pages_where(bool (*is_wanted)(const struct allocation *))
{
    struct allocation_list list = list_allocations(is_wanted);
    bool done = is_listed(list);
    for (size_t i = 0; i < list.count; i++)
        discard_pages(list.items[i]);
    end_listing(list);
    return done;
}

/* The pins and the key go with a context, so a copy is of no use in the next one. */
static bool enter_context(const uint8_t *uuid)
{
    bool is_new = false, entered = gpu_enter(uuid, &is_new);
    if (is_new && status->park.parked_bytes)
        return fail(PARK_IMPOSSIBLE, "its context has been destroyed");
    if (is_new && !discard_pages_where(has_pages))
        return false;
    if (is_new)
        host_copy_drop(false);
    return entered;
}

static bool unpark(uint64_t timeout)
{
    struct allocation_list list = list_allocations(is_parked);
    bool done = is_listed(list) && bring_back(list, timeout);
    end_listing(list);
    return done;
}

static bool is_on_one_gpu(struct allocation_list list)
{
    for (size_t i = 0; i < list.count; i++)
        if (memcmp(list.items[i]->mapping.gpu.uuid, list.items[0]->mapping.gpu.uuid, 16))
            return fail(PARK_IMPOSSIBLE, "it uses several GPUs");
    return list.count || fail(PARK_NOT_NOW, "none of its allocations can be parked");
}

static bool keep_applications(struct allocation_list *list)
{
    size_t kept = 0;
    for (size_t i = 0; i < list->count; i++) {
        struct allocation *each = list->items[i];
        if (!gpu_is_applications(each))
            each->is_left_alone = true;
        if (is_parkable(each))
            list->items[kept++] = each;
    }
    list->count = kept;
    return is_on_one_gpu(*list);
}

/* By the pages that have to move, for each page that comes free. Among equals, the smaller. */
static int cheapest_first(const void *one, const void *other)
{
    const struct allocation *a = *(void *const *)one, *b = *(void *const *)other;
    size_t for_a = a->cost * page_count(b), for_b = b->cost * page_count(a);
    if (for_a == for_b)
        for_a = page_count(a), for_b = page_count(b);
    return (for_a > for_b) - (for_a < for_b);
}

static struct allocation_list cheapest(struct allocation_list list, uint64_t bytes)
{
    qsort(list.items, list.count, sizeof *list.items, cheapest_first);
    size_t count = 0;
    for (uint64_t freed = 0; count < list.count && freed < bytes; count++)
        freed += list.items[count]->mapping.length;
    return (struct allocation_list){list.items, count};
}

static bool may_park(void)
{
    if (status->park.has_exported)
        return fail(PARK_IMPOSSIBLE, "it shares GPU memory with another process or device");
    if (graph_captures)
        return fail(PARK_NOT_NOW, "it is capturing a graph");
    return guard_is_holding() || fail(PARK_NOT_NOW, "the guard did not hold its work");
}

/* With `bytes` of 0 this only brings the host copy up to date. */
static void park(uint64_t bytes)
{
    bool was_running = !status->park.parked_bytes;
    struct allocation_list list = list_allocations(is_parkable);
    bool done = may_park() && is_listed(list) && is_on_one_gpu(list) &&
                enter_context(list.items[0]->mapping.gpu.uuid) && gpu_load_kernels() &&
                (status->park.is_proven = status->park.is_proven || prove_round_trip()) &&
                discard_pages_where(has_unneeded_pages) && keep_applications(&list) &&
                survey(list) && copy_out(bytes ? cheapest(list, bytes) : list, bytes > 0);
    end_listing(list);
    if (!done && was_running && status->park.parked_bytes)
        unpark(UNDO_TIMEOUT);
}

static void drop_copy(void)
{
    if (status->park.copy_bytes && !status->park.parked_bytes && !graph_captures &&
        enter_context(NULL) && discard_pages_where(has_pages))
        host_copy_drop(true);
}

static void *carry_out(void *argument)
{
    const struct order *order = argument;
    become_helper_thread();
    gate_admit_this_thread();
    if (order->command == COMMAND_PARK)
        park(order->argument);
    else if (order->command == COMMAND_DROP_COPY)
        drop_copy();
    else if (status->park.parked_bytes && enter_context(NULL))
        unpark(order->argument);
    gpu_leave();
    return NULL;
}

/* The calls are made on another thread, since the service thread is the driver's own. */
void park_run(enum command command, uint64_t argument)
{
    pthread_t thread;
    struct order order = {command, argument};
    status->park.result = PARK_DONE;
    if (!status->park.is_supported)
        fail(PARK_IMPOSSIBLE, "its libcuda lacks a function that parking needs");
    else if (start_thread(&thread, carry_out, &order))
        pthread_join(thread, NULL);
    else
        fail(PARK_NOT_NOW, "it cannot start another thread");
    if (status->park.result == PARK_IMPOSSIBLE && command == COMMAND_PARK)
        memmove(status->park_obstacle, status->park_problem, sizeof status->park_problem);
    guard_hold(status->park.parked_bytes > 0);
}

void park_before_lock(void)
{
    if (status->park.copy_bytes && !status->park.is_coming)
        park_run(COMMAND_DROP_COPY, 0);
}

void park_reset_in_child(void)
{
    allocations_reset_in_child();
    host_copy_reset_in_child();
    gpu_reset_in_child();
    graph_captures = 0;
}
