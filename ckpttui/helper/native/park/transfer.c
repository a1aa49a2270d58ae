/* Moves slices between the GPU and the host copy.
 *
 * At every moment, a slice is either whole on the GPU, or parked and whole in the host copy.
 */
#include "park.h"

#include <stdlib.h>
#include <string.h>

#define MOST_PAGES_A_BATCH 256
#define SHORTEST_BATCH (8 * MILLISECOND)
#define AMPLE_ROOM (2048 * MIB)
/* About this many slices can be made in the time that one takes to cross the link. */
#define MOST_ZEROS_BESIDE_A_COPY 8
#define RETRY_INTERVAL (MILLISECOND / 5)
/* How long a park waits for more host memory, if it can turn to the disk, and if it cannot. */
#define SHORT_WAIT_FOR_RAM (150 * MILLISECOND)
#define LONG_WAIT_FOR_RAM (2000 * MILLISECOND)
/* The time for a page, where crossing the link once takes 1. */
#define COST_OF_NEW_MEMORY 2
#define COST_OF_READING 16

static struct slice_list part_of(struct slice_list list, size_t from, size_t to)
{
    return (struct slice_list){list.items + from, to - from};
}

/* Digests. */

typedef void digest_user(struct slice *slice, struct page *page, const struct digest *digest);

static struct {
    struct page_move pages[MOST_PAGES_A_LAUNCH];
    struct slice *slices[MOST_PAGES_A_LAUNCH];
    struct digest digests[MOST_PAGES_A_LAUNCH];
    size_t count;
} to_digest;

static bool digest_gathered(digest_user *use)
{
    size_t count = to_digest.count;
    to_digest.count = 0;
    if (count && !gpu_digest(to_digest.pages, count, to_digest.digests))
        return false;
    for (size_t i = 0; i < count; i++) {
        struct slice *slice = to_digest.slices[i];
        size_t index = (to_digest.pages[i].to - slice->address) / PAGE_BYTES;
        use(slice, first_page(slice) + index, &to_digest.digests[i]);
    }
    return true;
}

static bool digest_all(struct slice_list list, digest_user *use)
{
    for (size_t i = 0; i < list.count; i++) {
        struct slice *slice = list.items[i];
        FOR_EACH_PAGE(page, slice) {
            if (has_gone(slice))
                break;
            to_digest.pages[to_digest.count].to = address_of(slice, page);
            to_digest.slices[to_digest.count++] = slice;
            if (to_digest.count == MOST_PAGES_A_LAUNCH && !digest_gathered(use))
                return false;
        }
    }
    return digest_gathered(use);
}

static void discard_page(struct page *page)
{
    host_copy_return(page);
    spill_discard(page);
}

void discard_pages(struct allocation *allocation)
{
    for (size_t i = 0; allocation->pages && i < pages_in(allocation->parameters.size); i++)
        discard_page(&allocation->pages[i]);
    free(allocation->pages);
    allocation->pages = NULL;
}

static size_t cost_of(const struct page *page)
{
    if (!page->digest.has_data)
        return 0;
    if (page->is_in_ram)
        return 1;
    return 2 + (page->copy ? 0 : page->is_on_disk ? COST_OF_READING : COST_OF_NEW_MEMORY);
}

static void update_page(struct slice *slice, struct page *page, const struct digest *digest)
{
    if (!digest->has_data)
        discard_page(page);
    if (memcmp(digest, &page->digest, sizeof *digest))
        page->is_in_ram = page->is_on_disk = false;
    page->digest = *digest;
    slice->cost += cost_of(page);
}

bool survey(struct slice_list list)
{
    for (size_t i = 0; i < list.count; i++) {
        struct slice *slice = list.items[i];
        struct allocation *each = slice->allocation;
        if (!each->pages &&
            !(each->pages = calloc(pages_in(each->parameters.size), sizeof *each->pages)))
            return fail(PARK_NOT_NOW, "it is out of host memory");
        slice->address = each->mapping.base + slice->offset;
        slice->cost = 0;
    }
    return digest_all(list, update_page);
}

static size_t count_pages(struct slice_list list, bool (*is_counted)(const struct page *))
{
    size_t count = 0;
    for (size_t i = 0; i < list.count; i++)
        FOR_EACH_PAGE(page, list.items[i])
            count += is_counted(page);
    return count;
}

static bool has_data(const struct page *page)
{
    return page->digest.has_data;
}

static bool is_zeros(const struct page *page)
{
    return !has_data(page);
}

static bool has_data_outside_ram(const struct page *page)
{
    return has_data(page) && !page->is_in_ram;
}

static bool lacks_place(const struct page *page)
{
    return has_data(page) && !page->copy;
}

size_t pages_without_copy(struct slice_list list)
{
    return count_pages(list, lacks_place);
}

size_t pages_to_copy(struct slice_list list)
{
    return count_pages(list, has_data_outside_ram);
}

size_t pages_of_zeros(struct slice_list list)
{
    return count_pages(list, is_zeros);
}

bool is_mostly_zeros(struct slice_list list)
{
    return pages_of_zeros(list) > count_pages(list, has_data);
}

/* Progress is published after each batch. Batches grow until their number costs no time. */

struct pace {
    bool to_gpu, by_kernel;
    size_t pages_a_batch, pages_under_way;
    uint64_t began_at;
};

static bool start_batch(struct pace *pace, const struct page_move *moves, size_t count)
{
    pace->began_at = pace->pages_under_way ? pace->began_at : now();
    pace->pages_under_way += count;
    return pace->by_kernel ? gpu_launch_moves(moves, count)
                           : gpu_start_moves(moves, count, pace->to_gpu);
}

static bool finish_batch(struct pace *pace)
{
    if (!pace->pages_under_way)
        return true;
    if (!gpu_finish())
        return false;
    uint64_t ended_at = now();
    if (ended_at - pace->began_at < SHORTEST_BATCH && pace->pages_a_batch < MOST_PAGES_A_BATCH)
        pace->pages_a_batch *= 2;
    if (!is_in_trial) {
        status->copy_began_at = status->copy_began_at ? status->copy_began_at : pace->began_at;
        status->copy_ended_at = ended_at;
        status->copying_time += ended_at - pace->began_at;
        *(pace->to_gpu ? &status->bytes_to_gpu : &status->bytes_to_host) +=
            pace->pages_under_way * PAGE_BYTES;
    }
    pace->pages_under_way = 0;
    return true;
}

/* Pages of one slice that pass through the transit pages, to or from the file. */
struct file_batch {
    struct page_io pages[MOST_TRANSIT_PAGES];
    size_t count;
};

static bool move_file_batch(struct file_batch *batch, const struct slice *slice, struct pace *pace)
{
    struct page_move moves[MOST_TRANSIT_PAGES];
    size_t count = batch->count;
    batch->count = 0;
    if (count && !finish_batch(pace))
        return false;
    if (!count || has_gone(slice))
        return true;
    for (size_t i = 0; i < count; i++) {
        uint64_t on_gpu = address_of(slice, batch->pages[i].page);
        uint64_t on_host = (uintptr_t)batch->pages[i].buffer;
        moves[i] = pace->to_gpu ? (struct page_move){on_gpu, on_host}
                                : (struct page_move){on_host, on_gpu};
    }
    return (!pace->to_gpu || spill_read(batch->pages, count)) && start_batch(pace, moves, count) &&
           finish_batch(pace) && (pace->to_gpu || spill_write(batch->pages, count));
}

static bool add_to_file_batch(struct file_batch *batch, const struct slice *slice,
                              struct page *page, struct pace *pace)
{
    size_t room;
    char *transit = host_copy_transit(&room);
    if (!transit)
        return false;
    batch->pages[batch->count] = (struct page_io){page, transit + batch->count * PAGE_BYTES};
    return ++batch->count < room || move_file_batch(batch, slice, pace);
}

/* The way out. While one batch crosses the link, the slices before it are given back, and host
 * memory is found for the next. */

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
    /* All at once, since each unmapping would wait for a kernel of the process that comes in. */
    if (is_mostly_zeros(out->list) && !send_batch(out, out->current = count_ready(out->list)))
        return false;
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

bool copy_out(struct slice_list list, bool then_park)
{
    static struct departure out;
    /* A few changed pages go first, so that every slice is then ready to be given back at once. */
    if (then_park && is_mostly_zeros(list) && pages_to_copy(list) <= MOST_PAGES_A_BATCH &&
        pages_without_copy(list) <= host_copy_free_pages() && !copy_out(list, false))
        return false;
    out = (struct departure){.list = list, .then_park = then_park, .pace = {.pages_a_batch = 1}};
    host_copy_expect(pages_without_copy(list));
    bool done = gather_slices(&out);
    host_copy_expect(0);
    if (!done)
        gpu_finish(); /* copies may be under way, into pages that are about to be given back */
    return done;
}

/* The way in. The last copies of one slice run while the next is being made. */

struct arrival {
    struct slice_list list;
    size_t filled, verified;
    /* The slices of zeros come last in the list, and are made while the others' data comes in. */
    size_t first_zeros, next_zeros;
    size_t pages_to_verify;
    uint64_t known_free; /* on the GPU: the last reading, less what has been taken since */
    struct pace pace;
};

static void compare_page(struct slice *slice, struct page *page, const struct digest *digest)
{
    slice->cost += memcmp(digest, &page->digest, sizeof *digest) != 0;
}

/* Afterwards, a slice's cost is the number of its pages that differ. */
static bool compare(struct slice_list list)
{
    for (size_t i = 0; i < list.count; i++)
        list.items[i]->cost = 0;
    return digest_all(list, compare_page);
}

static bool write_zeros(const struct slice *slice)
{
    struct page_move moves[MOST_PAGES_A_BATCH];
    size_t count = 0;
    FOR_EACH_PAGE(page, slice) {
        if (page->digest.has_data)
            continue;
        moves[count++] = (struct page_move){address_of(slice, page), 0};
        if (!(count %= MOST_PAGES_A_BATCH) && !gpu_launch_moves(moves, MOST_PAGES_A_BATCH))
            return false;
    }
    return !count || gpu_launch_moves(moves, count);
}

/* The driver hands out cleared memory, but does not promise to. */
static bool compare_with_zeros_written(struct slice_list list)
{
    bool has_difference = false, done = compare(list);
    for (size_t i = 0; done && i < list.count; i++) {
        has_difference |= list.items[i]->cost > 0;
        done = !list.items[i]->cost || has_gone(list.items[i]) || write_zeros(list.items[i]);
    }
    return done && (!has_difference || compare(list));
}

static bool has_too_much_copy(void)
{
    return !is_in_trial && status->park.copy_bytes > status->copy.keep_bytes;
}

/* A slice counts as back only once each page has the digest that it left with. Its host memory can
 * then go to the process that is making room for it. */
static bool verify_filled(struct arrival *in)
{
    struct slice_list list = part_of(in->list, in->verified, in->filled);
    in->verified = in->filled;
    in->pages_to_verify = 0;
    if (!finish_batch(&in->pace) || !compare_with_zeros_written(list))
        return false;
    bool all_whole = true;
    for (size_t i = 0; i < list.count; i++) {
        struct slice *slice = list.items[i];
        slice->is_parked = slice->cost > 0;
        all_whole &= !slice->is_parked;
        FOR_EACH_PAGE(page, slice)
            page->is_parked = slice->is_parked;
    }
    if (has_too_much_copy())
        host_copy_shrink(status->copy.keep_bytes, false);
    status->save.is_damaged |= !all_whole && status->save.was_loaded;
    return all_whole || fail(PARK_NOT_NOW, "its data came back with another digest");
}

/* Asking costs as much as a slice does, so it asks only when the last answer may not be enough. */
static bool has_room_for(struct arrival *in, uint64_t bytes)
{
    if (in->known_free < bytes + AMPLE_ROOM)
        in->known_free = gpu_free_bytes();
    bool fits = in->known_free >= bytes + LEAST_FREE;
    in->known_free -= fits ? bytes : 0;
    return fits;
}

/* While it takes room as that comes, it leaves what a checkpoint of another process needs. */
static bool allocate_again(struct arrival *in, struct slice *slice, uint64_t timeout)
{
    uint64_t began = now();
    uint32_t error;
    for (;; pause_for(RETRY_INTERVAL)) {
        bool fits = !timeout || !slice->lacks_memory || has_room_for(in, slice->bytes);
        error = fits ? redo_slice(slice) : STATUS_NO_MEMORY;
        if (!error || now() - began >= timeout)
            break;
        in->known_free = 0;
        /* Without the first, the wait would count as copying. */
        if (!finish_batch(&in->pace) || (has_too_much_copy() && !verify_filled(in)))
            return false;
    }
    status->mapping_time += now() - began;
    if (error == STATUS_NO_MEMORY)
        return fail(PARK_NO_ROOM, "there is no room on its GPU");
    return !error || fail(PARK_NOT_NOW, "the driver did not allocate again (status %#x)", error);
}

static bool send_moves(const struct slice *slice, struct pace *pace, const struct page_move *moves,
                       size_t *count)
{
    size_t gathered = *count;
    *count = 0;
    /* Several slices may be under way, so that the link does not idle while the next is made. */
    if (gathered && pace->pages_under_way >= pace->pages_a_batch && !finish_batch(pace))
        return false;
    return !gathered || has_gone(slice) || start_batch(pace, moves, gathered);
}

/* Its last batch is still under way when this returns. */
static bool fill(const struct slice *slice, struct pace *pace)
{
    struct page_move moves[MOST_PAGES_A_BATCH];
    struct file_batch from_file = {.count = 0};
    size_t count = 0;
    FOR_EACH_PAGE(page, slice) {
        if (has_data_outside_ram(page) && !add_to_file_batch(&from_file, slice, page, pace))
            return false;
        if (!page->is_in_ram)
            continue;
        moves[count++] = (struct page_move){address_of(slice, page), (uintptr_t)page->copy};
        if (!host_copy_pin(page) ||
            (count >= pace->pages_a_batch && !send_moves(slice, pace, moves, &count)))
            return false;
    }
    return move_file_batch(&from_file, slice, pace) && send_moves(slice, pace, moves, &count);
}

/* A restore has made the memory again, and has filled it from the placeholder. */
static bool is_restored(const struct slice *slice)
{
    return slice->allocation->is_checkpointed;
}

static int most_in_ram_first(const void *one, const void *other)
{
    const struct slice *a = *(void *const *)one, *b = *(void *const *)other;
    if (a->cost != b->cost)
        return a->cost < b->cost ? 1 : -1;
    return (a->address > b->address) - (a->address < b->address);
}

static bool needs_memory(const struct slice *slice)
{
    return !has_gone(slice) && !is_restored(slice);
}

/* Not beside a kernel, for which each mapping would wait. With host memory short, the room goes to
 * the slices whose pages it can then give up. */
static void make_zeros_early(struct arrival *in)
{
    if (in->pace.by_kernel || has_too_much_copy())
        return;
    size_t end = at_most(in->next_zeros + MOST_ZEROS_BESIDE_A_COPY, in->list.count);
    for (; in->next_zeros < end; in->next_zeros++) {
        struct slice *slice = in->list.items[in->next_zeros];
        if (needs_memory(slice) && (!has_room_for(in, slice->bytes) || redo_slice(slice)))
            return;
    }
}

/* A slice that stays parked must not keep memory, since no later park would give that back. */
static void undo_unfilled(struct slice_list list)
{
    for (size_t i = 0; i < list.count; i++) {
        struct slice *slice = list.items[i];
        if (needs_memory(slice) && !slice->lacks_memory &&
            (slice->lacks_mapping || unmap_slice(slice)))
            free_slice(slice);
    }
}

static bool fill_all(struct arrival *in, uint64_t timeout)
{
    while (in->filled < in->list.count) {
        struct slice *slice = in->list.items[in->filled];
        if ((needs_memory(slice) && !allocate_again(in, slice, timeout)) || !fill(slice, &in->pace))
            break;
        if (++in->filled <= in->first_zeros)
            make_zeros_early(in);
        in->pages_to_verify += pages_in(slice->bytes);
        size_t enough = has_too_much_copy() ? MOST_PAGES_A_BATCH : MOST_PAGES_A_LAUNCH;
        if (in->pages_to_verify >= enough && !verify_filled(in))
            return false;
    }
    return verify_filled(in) && in->filled == in->list.count;
}

bool bring_back(struct slice_list list, uint64_t timeout, bool by_kernel)
{
    struct pace pace = {.to_gpu = true, .by_kernel = by_kernel, .pages_a_batch = 1};
    struct arrival in = {.list = list, .pace = pace};
    for (size_t i = 0; i < list.count; i++) {
        list.items[i]->cost = 0;
        FOR_EACH_PAGE(page, list.items[i])
            list.items[i]->cost += (size_t)page->is_in_ram + (page->digest.has_data != 0);
        in.first_zeros += list.items[i]->cost > 0;
    }
    if (list.count)
        qsort(list.items, list.count, sizeof *list.items, most_in_ram_first);
    in.next_zeros = in.first_zeros;
    bool done = fill_all(&in, timeout);
    size_t unfilled_zeros = in.filled > in.first_zeros ? in.filled : in.first_zeros;
    undo_unfilled(part_of(list, unfilled_zeros, list.count));
    return done;
}
