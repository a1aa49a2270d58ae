/* Moves slices from the GPU to the host copy. While one batch crosses the link, the slices before
 * it are given back, and host memory is found for the next. */
#include "park.h"

/* How long a park waits for more host memory, if it can turn to the disk, and if it cannot. */
#define SHORT_WAIT_FOR_RAM (150 * MILLISECOND)
#define LONG_WAIT_FOR_RAM (2000 * MILLISECOND)

struct batch {
    struct page_move moves[MOST_PAGES_A_BATCH];
    struct page *pages[MOST_PAGES_A_BATCH];
    size_t count;
};

struct departure {
    struct slice_list list;
    bool then_park;
    size_t current;        /* the slice whose pages are being gathered */
    size_t sent, returned; /* the slices whose last batch has been started, and has arrived */
    struct pace pace;
    struct batch gathered, under_way;
    struct file_batch to_file;
    uint64_t waited_at_limit; /* the host limit that did not grow, plus 1 */
};

static bool give_back(struct slice_list list)
{
    uint64_t began = now();
    bool done = true;
    size_t unmapped = 0;
    for (; done && unmapped < list.count; unmapped += done) {
        struct slice *slice = list.items[unmapped];
        if (has_gone(slice))
            continue;
        FOR_EACH_PAGE(page, slice)
            page->is_parked = true;
        done = unmap_slice(slice);
    }
    for (size_t i = 0; i < unmapped; i++)
        done &= has_gone(list.items[i]) || free_slice(list.items[i]);
    status->unmapping_time += now() - began;
    return done;
}

/* `complete` is how many slices will have been copied whole once the gathered batch arrives. */
static bool send_batch(struct departure *out, size_t complete)
{
    if (!finish_batch(&out->pace))
        return false;
    while (out->under_way.count)
        out->under_way.pages[--out->under_way.count]->is_in_ram = true;
    if (out->gathered.count && !has_gone(out->list.items[out->current])) {
        out->under_way = out->gathered;
        if (!start_batch(&out->pace, out->under_way.moves, out->under_way.count))
            return false;
    }
    out->gathered.count = 0;
    size_t arrived = out->under_way.count ? out->sent : complete;
    out->sent = complete;
    if (!out->then_park || arrived <= out->returned)
        return true;
    struct slice_list copied = part_of(out->list, out->returned, arrived);
    out->returned = arrived;
    return give_back(copied);
}

static bool send_all(struct departure *out, size_t complete)
{
    return send_batch(out, complete) && send_batch(out, complete);
}

/* A copy ahead of need gives way to the process's work. */
static bool is_interrupted(const struct departure *out)
{
    return !out->then_park && status->guard.waiting_since;
}

/* The disk is a way out only once ckpttui has answered, which can take long on a busy host. */
static uint64_t wait_for_ram(const struct departure *out)
{
    bool may_use_disk = spill_is_open() && status->copy.has_answered;
    return may_use_disk || !out->then_park ? SHORT_WAIT_FOR_RAM : LONG_WAIT_FOR_RAM;
}

/* The room on the GPU is given back first, since the process that takes it then gives up its own
 * host copy. Returns false only on a failure; the page may still have no place afterwards. */
static bool find_host_memory(struct departure *out, struct page *page)
{
    uint64_t began = now(), limit = status->park.host_limit;
    if (out->waited_at_limit != limit + 1 && !host_copy_take(page)) {
        if (problem.result != PARK_DONE || !send_all(out, out->current))
            return false;
        while (status->park.host_limit == limit && now() < began + wait_for_ram(out) &&
               !is_interrupted(out))
            pause_for(RETRY_INTERVAL);
        limit = status->park.host_limit;
        if (!host_copy_take(page))
            out->waited_at_limit = limit + 1;
    }
    status->mapping_time += now() - began;
    return problem.result == PARK_DONE;
}

static bool gather_page(struct departure *out, struct page *page)
{
    struct slice *slice = out->list.items[out->current];
    if ((!page->copy && !find_host_memory(out, page)) || !host_copy_pin(page))
        return false;
    if (page->copy) {
        struct batch *batch = &out->gathered;
        batch->moves[batch->count].to = (uintptr_t)page->copy;
        batch->moves[batch->count].from = address_of(slice, page);
        batch->pages[batch->count++] = page;
        return batch->count < out->pace.pages_a_batch || send_batch(out, out->current);
    }
    if (page->is_on_disk || !out->then_park)
        return true;
    if (!spill_is_open())
        return fail(PARK_NOT_NOW, "its host copy would take %zu MiB, and there is room for %zu MiB",
                    (size_t)status->copy.host_wanted / MIB, (size_t)status->park.copy_bytes / MIB);
    return send_all(out, out->current) && add_to_file_batch(&out->to_file, slice, page, &out->pace);
}

/* The cheapest slices come first, and may have nothing to copy. */
static size_t count_ready(struct slice_list list)
{
    size_t count = 0;
    while (count < list.count && !pages_to_copy(part_of(list, count, count + 1)))
        count++;
    return count;
}

static bool gather_slices(struct departure *out)
{
    for (; out->current < out->list.count; out->current++) {
        struct slice *slice = out->list.items[out->current];
        FOR_EACH_PAGE(page, slice) {
            if (is_interrupted(out))
                return send_all(out, out->current);
            if (has_data_outside_ram(page) && !gather_page(out, page))
                return false;
        }
        if (!move_file_batch(&out->to_file, slice, &out->pace) ||
            !send_batch(out, out->current + 1))
            return false;
    }
    return send_batch(out, out->list.count);
}

/* The first `ready` slices have nothing to copy, and are given back together. */
static bool depart(struct slice_list list, bool then_park, size_t ready)
{
    static struct departure out;
    out = (struct departure){
        .list = list, .then_park = then_park, .current = ready, .pace = {.pages_a_batch = 1}};
    host_copy_expect(pages_without_copy(list));
    bool done = send_batch(&out, ready) && gather_slices(&out);
    host_copy_expect(0);
    if (!done)
        gpu_finish(); /* copies may be under way, into pages that are about to be given back */
    return done;
}

/* In a switch of mostly zeros, each later unmapping would wait for a kernel of the process that
 * comes in. So a few changed pages go first, and all that is ready is then unmapped at once. */
bool copy_out(struct slice_list list, bool then_park)
{
    if (!then_park || !is_mostly_zeros(list))
        return depart(list, then_park, 0);
    bool has_few_changes = pages_to_copy(list) <= MOST_PAGES_A_BATCH &&
                           pages_without_copy(list) <= host_copy_free_pages();
    return (!has_few_changes || depart(list, false, 0)) && depart(list, true, count_ready(list));
}
