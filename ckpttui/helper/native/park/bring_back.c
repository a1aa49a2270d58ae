/* Moves slices from the host copy to the GPU. The last copies of one slice run while the next is
 * being made. */
#include "park.h"

#include <stdlib.h>
#include <string.h>

#define AMPLE_ROOM (2048 * MIB)
/* About this many slices can be made in the time that one takes to cross the link. */
#define MOST_ZEROS_BESIDE_A_COPY 8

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
