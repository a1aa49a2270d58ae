/* Moves allocations between the GPU and the host copy.
 *
 * At every moment, an allocation is either whole on the GPU, or parked and whole in the host copy.
 */
#include "park.h"

#include <stdlib.h>
#include <string.h>

#define MOST_PAGES_A_BATCH 256
#define SHORTEST_BATCH (4 * MILLISECOND)
#define RETRY_INTERVAL MILLISECOND

static uint64_t address_of(const struct allocation *allocation, size_t page)
{
    return allocation->mapping.base + page * PAGE_BYTES;
}

static struct allocation_list part_of(struct allocation_list list, size_t from, size_t to)
{
    return (struct allocation_list){list.items + from, to - from};
}

static void *room_for_each_page(struct allocation_list list, size_t bytes)
{
    size_t count = 1;
    for (size_t i = 0; i < list.count; i++)
        count += page_count(list.items[i]);
    void *room = calloc(count, bytes);
    if (!room)
        fail(PARK_NOT_NOW, "it is out of host memory");
    return room;
}

/* The digests of all their pages, in order. The caller frees them. */
static struct digest *digest_all(struct allocation_list list)
{
    struct page_move *pages = room_for_each_page(list, sizeof *pages);
    struct digest *digests = room_for_each_page(list, sizeof *digests);
    size_t count = 0;
    for (size_t i = 0; pages && i < list.count; i++)
        for (size_t page = 0; page < page_count(list.items[i]); page++)
            pages[count++].to = address_of(list.items[i], page);
    if (!pages || !digests || !gpu_digest(pages, count, digests)) {
        free(digests);
        digests = NULL;
    }
    free(pages);
    return digests;
}

void discard_pages(struct allocation *allocation)
{
    for (size_t i = 0; allocation->pages && i < page_count(allocation); i++)
        host_copy_return_page(allocation->pages[i].copy);
    free(allocation->pages);
    allocation->pages = NULL;
}

static void update_page(struct page *page, const struct digest *digest)
{
    if (!digest->has_data) {
        host_copy_return_page(page->copy);
        page->copy = NULL;
    }
    bool is_unchanged = page->is_copied && !memcmp(digest, &page->digest, sizeof *digest);
    page->is_copied = is_unchanged || !digest->has_data;
    page->digest = *digest;
}

bool survey(struct allocation_list list)
{
    for (size_t i = 0; i < list.count; i++) {
        struct allocation *each = list.items[i];
        if (!each->pages &&
            !(each->pages = room_for_each_page(part_of(list, i, i + 1), sizeof *each->pages)))
            return false;
    }
    struct digest *digests = digest_all(list), *next = digests;
    for (size_t i = 0; digests && i < list.count; i++) {
        struct allocation *each = list.items[i];
        each->cost = 0;
        for (struct page *page = each->pages; page < each->pages + page_count(each); page++) {
            update_page(page, next++);
            each->cost += (size_t)!page->is_copied + (page->digest.has_data != 0);
        }
    }
    free(digests);
    return digests;
}

/* Progress is published after each batch. Batches grow until their number costs no time. */
struct pace {
    word *counter;
    size_t pages_a_batch, pages_under_way;
    uint64_t began_at;
};

static bool start_batch(struct pace *pace, const struct page_move *moves, size_t count)
{
    pace->began_at = now();
    for (size_t i = 0; i < count; i++)
        pace->pages_under_way += moves[i].from != 0;
    return gpu_start_moves(moves, count);
}

static bool finish_batch(struct pace *pace)
{
    if (!pace->pages_under_way)
        return true;
    if (!gpu_await_copies())
        return false;
    uint64_t ended_at = now();
    if (ended_at - pace->began_at < SHORTEST_BATCH && pace->pages_a_batch < MOST_PAGES_A_BATCH)
        pace->pages_a_batch *= 2;
    if (status->park.is_proven) { /* the trial's bytes are not the process's */
        status->copy_began_at = status->copy_began_at ? status->copy_began_at : pace->began_at;
        status->copy_ended_at = ended_at;
        status->copying_time += ended_at - pace->began_at;
        *pace->counter += pace->pages_under_way * PAGE_BYTES;
    }
    pace->pages_under_way = 0;
    return true;
}

/* Pages that are on their way to the host copy. They all belong to one allocation. */
struct batch {
    struct pace pace;
    struct page_move moves[MOST_PAGES_A_BATCH];
    struct page *pages[MOST_PAGES_A_BATCH];
    size_t count;
};

static bool send_batch(struct batch *batch)
{
    if (!start_batch(&batch->pace, batch->moves, batch->count) || !finish_batch(&batch->pace))
        return false;
    while (batch->count)
        batch->pages[--batch->count]->is_copied = true;
    return true;
}

static bool give_page_a_copy(struct page *page, size_t *pages_to_come)
{
    uint64_t began = now();
    page->copy = host_copy_take_page((*pages_to_come)--);
    status->mapping_time += now() - began;
    return page->copy;
}

static bool give_back(struct allocation *allocation)
{
    uint64_t began = now();
    bool done = undo_allocation(allocation);
    status->unmapping_time += now() - began;
    return done;
}

bool copy_out(struct allocation_list list, bool then_park)
{
    size_t lacking = 0;
    for (size_t i = 0; i < list.count; i++)
        for (size_t at = 0; at < page_count(list.items[i]); at++)
            lacking += !list.items[i]->pages[at].is_copied && !list.items[i]->pages[at].copy;
    if (!host_copy_may_hold(lacking))
        return false;
    host_copy_sort_free_pages();

    struct batch batch = {.pace = {.counter = &status->bytes_to_host, .pages_a_batch = 1}};
    for (size_t i = 0; i < list.count; i++) {
        struct allocation *each = list.items[i];
        for (size_t at = 0; at < page_count(each); at++) {
            struct page *page = &each->pages[at];
            if (!then_park && status->guard.waiting_since)
                return true; /* a copy ahead of need gives way to the process's work */
            if (page->is_copied)
                continue;
            if (!page->copy && !give_page_a_copy(page, &lacking))
                return false;
            batch.moves[batch.count].to = (uintptr_t)page->copy;
            batch.moves[batch.count].from = address_of(each, at);
            batch.pages[batch.count++] = page;
            if (batch.count >= batch.pace.pages_a_batch && !send_batch(&batch))
                return false;
        }
        if (!send_batch(&batch) || (then_park && !give_back(each)))
            return false;
    }
    return true;
}

/* While it takes room as that comes, it leaves what a checkpoint of another process needs. */
static bool allocate_again(struct allocation *allocation, uint64_t timeout, struct pace *pace)
{
    uint64_t began = now(), bytes = allocation->mapping.length;
    uint32_t error;
    for (;; pause_for(RETRY_INTERVAL)) {
        bool fits = !timeout || !allocation->lacks_memory || gpu_has_free(bytes + LEAST_FREE);
        error = fits ? redo_allocation(allocation) : STATUS_NO_MEMORY;
        if (!error || now() - began >= timeout)
            break;
        if (!finish_batch(pace)) /* or the wait would count as copying */
            return false;
    }
    status->mapping_time += now() - began;
    if (error == STATUS_NO_MEMORY)
        return fail(PARK_NO_ROOM, "there is no room on its GPU");
    return !error || fail(PARK_NOT_NOW, "the driver did not allocate again (status %#x)", error);
}

/* Its last batch is still under way when this returns. */
static bool fill(const struct allocation *allocation, struct pace *pace)
{
    struct page_move moves[MOST_PAGES_A_BATCH];
    for (size_t at = 0; at < page_count(allocation);) {
        size_t count = 0, with_data = 0;
        for (; at < page_count(allocation) && count < MOST_PAGES_A_BATCH; at++) {
            const char *copy = allocation->pages[at].copy;
            if (copy && with_data++ == pace->pages_a_batch)
                break;
            moves[count++] = (struct page_move){address_of(allocation, at), (uintptr_t)copy};
        }
        if (!finish_batch(pace) || !start_batch(pace, moves, count))
            return false;
    }
    return true;
}

/* An allocation counts as back only once each page has the digest that it left with. */
static bool verify(struct allocation_list list)
{
    struct digest *digests = digest_all(list), *next = digests;
    bool all_whole = digests;
    for (size_t i = 0; digests && i < list.count; i++) {
        struct allocation *each = list.items[i];
        bool is_whole = true;
        for (size_t at = 0; at < page_count(each); at++)
            is_whole &= !memcmp(next++, &each->pages[at].digest, sizeof *next);
        each->is_parked = !is_whole;
        all_whole &= is_whole;
    }
    free(digests);
    return all_whole || fail(PARK_NOT_NOW, "its data came back with another digest");
}

static int most_data_first(const void *one, const void *other)
{
    const struct allocation *a = *(void *const *)one, *b = *(void *const *)other;
    return (a->cost < b->cost) - (a->cost > b->cost);
}

/* The last copies of one allocation run while the next is being made. */
bool bring_back(struct allocation_list list, uint64_t timeout)
{
    qsort(list.items, list.count, sizeof *list.items, most_data_first);
    struct pace pace = {.counter = &status->bytes_to_gpu, .pages_a_batch = 1};
    size_t made = 0;
    for (; made < list.count && allocate_again(list.items[made], timeout, &pace); made++)
        if (!fill(list.items[made], &pace))
            return false;
    if (!finish_batch(&pace) || !gpu_finish())
        return false;
    return verify(part_of(list, 0, made)) && made == list.count;
}
