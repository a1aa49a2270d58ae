/* Moves slices from the host copy to the GPU. The last copies of one slice run while the next is
 * being made. */
#include "park.h"

#include <stdlib.h>
#include <string.h>

#define AMPLE_ROOM (2048 * MIB)
/* The driver clears about this many pages in the time that one takes to cross the link. */
#define CLEARED_FOR_EACH_COPIED 7

/* Slices that are made in order, and verified in groups. */
struct queue {
    struct slice_list list;
    size_t made, verified, pages_to_verify;
    size_t pages_left; /* of the queue's own kind: with data, or of zeros */
};

struct arrival {
    struct queue data, zeros; /* the slices of zeros are made while the others' data comes in */
    uint64_t known_free;      /* on the GPU: the last reading, less what has been taken since */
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
    return done && (!has_difference || (gpu_finish() && compare(list)));
}

static bool has_too_much_copy(void)
{
    return !is_in_trial && status->park.copy_bytes > status->copy.keep_bytes;
}

/* A slice counts as back only once each page has the digest that it left with. */
static bool verify(struct queue *queue)
{
    struct slice_list list = part_of(queue->list, queue->verified, queue->made);
    queue->verified = queue->made;
    queue->pages_to_verify = 0;
    if (!compare_with_zeros_written(list))
        return false;
    bool all_whole = true;
    for (size_t i = 0; i < list.count; i++) {
        struct slice *slice = list.items[i];
        slice->is_parked = slice->cost > 0;
        all_whole &= !slice->is_parked;
        FOR_EACH_PAGE(page, slice)
            page->is_parked = slice->is_parked;
    }
    status->save.is_damaged |= !all_whole && status->save.was_loaded;
    return all_whole || fail(PARK_NOT_NOW, "its data came back with another digest");
}

/* No copy is under way afterwards, so host memory can go to the process that is making room. */
static bool verify_data(struct arrival *in)
{
    if (!finish_batch(&in->pace) || !verify(&in->data))
        return false;
    if (has_too_much_copy())
        host_copy_shrink(status->copy.keep_bytes, false);
    return true;
}

/* Moves on to the queue's next slice. Returns whether enough has been made for a verification. */
static bool count_as_made(struct queue *queue)
{
    queue->pages_to_verify += pages_in(queue->list.items[queue->made++]->bytes);
    size_t enough = has_too_much_copy() ? MOST_PAGES_A_BATCH : MOST_PAGES_A_LAUNCH;
    return queue->pages_to_verify >= enough;
}

/* NULL once all have been made. */
static struct slice *next_of(const struct queue *queue)
{
    return queue->made < queue->list.count ? queue->list.items[queue->made] : NULL;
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
        if (!finish_batch(&in->pace) || (has_too_much_copy() && !verify_data(in)))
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

/* Zeros are made as late as still ends with the data, so that the first room goes to the link's
 * work. With host memory short, it all goes to the slices whose pages can then be given up. */
static bool make_zeros_that_are_due(struct arrival *in)
{
    while (in->zeros.pages_left > CLEARED_FOR_EACH_COPIED * in->data.pages_left) {
        struct slice *slice = next_of(&in->zeros);
        if (has_too_much_copy() ||
            (needs_memory(slice) && (!has_room_for(in, slice->bytes) || redo_slice(slice))))
            break;
        in->zeros.pages_left -= pages_in(slice->bytes);
        if (count_as_made(&in->zeros) && !verify(&in->zeros))
            return false;
    }
    return true;
}

static bool fill_data(struct arrival *in, uint64_t timeout)
{
    size_t all_data = in->data.pages_left, all_pages = all_data + in->zeros.pages_left;
    for (struct slice *slice; (slice = next_of(&in->data));) {
        /* The copy engine is the faster, once the driver has cleared what was freed. */
        size_t cleared = (all_data - in->data.pages_left) * CLEARED_FOR_EACH_COPIED;
        in->pace.by_kernel &= cleared < all_pages;
        in->data.pages_left -= pages_with_data((struct slice_list){&slice, 1});
        if ((needs_memory(slice) && !allocate_again(in, slice, timeout)) ||
            !fill(slice, &in->pace) || (count_as_made(&in->data) && !verify_data(in)) ||
            !make_zeros_that_are_due(in))
            return false;
    }
    return true;
}

static bool make_other_zeros(struct arrival *in, uint64_t timeout)
{
    for (struct slice *slice; (slice = next_of(&in->zeros));) {
        if ((needs_memory(slice) && !allocate_again(in, slice, timeout)) ||
            (count_as_made(&in->zeros) && !verify(&in->zeros)))
            return false;
    }
    return true;
}

bool bring_back(struct slice_list list, uint64_t timeout, bool by_kernel)
{
    size_t with_data = 0;
    for (size_t i = 0; i < list.count; i++) {
        list.items[i]->cost = 0;
        FOR_EACH_PAGE(page, list.items[i])
            list.items[i]->cost += (size_t)page->is_in_ram + (page->digest.has_data != 0);
        with_data += list.items[i]->cost > 0;
    }
    if (list.count)
        qsort(list.items, list.count, sizeof *list.items, most_in_ram_first);
    struct slice_list data = part_of(list, 0, with_data);
    struct slice_list zeros = part_of(list, with_data, list.count);
    struct arrival in = {.data = {.list = data, .pages_left = pages_with_data(data)},
                         .zeros = {.list = zeros, .pages_left = pages_of_zeros(zeros)},
                         .pace = {.to_gpu = true, .by_kernel = by_kernel, .pages_a_batch = 1}};
    bool done = fill_data(&in, timeout) && make_other_zeros(&in, timeout);
    /* After a failure too, since no later park would take the memory of a slice that is parked. */
    done &= verify(&in.zeros);
    return verify_data(&in) && done;
}
