/* The pinned host memory that holds the copied pages. It is taken and given back in chunks. */
#include "park.h"

#include <stdlib.h>
#include <sys/mman.h>

#define MOST_PAGES_A_CHUNK 64
#define FEWEST_TRANSIT_PAGES 2

struct host_chunk {
    struct host_chunk *next;
    char *mapping, *start; /* the mapping has one more page, so that `start` can be aligned */
    size_t pages, used;
    bool is_pinned;
    _Atomic size_t next_to_touch;
    struct page *owners[MOST_PAGES_A_CHUNK];
};

/* What giving a chunk back would lose, from the least to the most. */
enum loss { NOTHING, OLD_PAGES, CHOSEN_PAGES, ONLY_COPY };

static struct host_chunk *chunks, *transit;
static struct host_chunk *filling; /* the one that the last page was taken from */
static size_t free_count, total_count, expected_count;

static void touch_pages(void *argument)
{
    struct host_chunk *chunk = argument;
    for (size_t page; (page = chunk->next_to_touch++) < chunk->pages;)
        for (size_t at = 0; at < PAGE_BYTES; at += SMALL_PAGE)
            ((volatile char *)chunk->start)[page * PAGE_BYTES + at] = 0;
}

static bool pin(struct host_chunk *chunk)
{
    return chunk->is_pinned = chunk->is_pinned || gpu_pin(chunk->start, chunk->pages * PAGE_BYTES);
}

static bool unpin(struct host_chunk *chunk)
{
    chunk->is_pinned = chunk->is_pinned && !gpu_unpin(chunk->start);
    return !chunk->is_pinned;
}

static struct host_chunk *new_chunk(size_t pages)
{
    size_t bytes = (pages + 1) * PAGE_BYTES;
    struct host_chunk *chunk = calloc(1, sizeof *chunk);
    char *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!chunk || mapping == MAP_FAILED || madvise(mapping, bytes, MADV_DONTFORK) != 0) {
        if (mapping != MAP_FAILED)
            munmap(mapping, bytes);
        free(chunk);
        return NULL;
    }
    chunk->mapping = mapping;
    chunk->start = mapping + PAGE_BYTES - (uintptr_t)mapping % PAGE_BYTES;
    chunk->pages = pages;
    madvise(chunk->start, pages * PAGE_BYTES, MADV_HUGEPAGE);
    madvise(mapping, bytes, MADV_DONTDUMP);
    on_every_cpu(touch_pages, chunk);
    status->park.copy_bytes = (total_count += pages) * PAGE_BYTES;
    return chunk;
}

static void delete_chunk(struct host_chunk *chunk)
{
    munmap(chunk->mapping, (chunk->pages + 1) * PAGE_BYTES);
    status->park.copy_bytes = (total_count -= chunk->pages) * PAGE_BYTES;
    free(chunk);
}

/* A chunk is no larger than a slice, so each slice that comes back can free one. */
static struct host_chunk *add_chunk(void)
{
    size_t limit = is_in_trial ? SIZE_MAX : status->park.host_limit / PAGE_BYTES;
    size_t pages = at_most(expected_count ? expected_count : 1, gpu_slice_bytes() / PAGE_BYTES);
    pages = at_most(at_most(pages, MOST_PAGES_A_CHUNK), limit - at_most(limit, total_count));
    struct host_chunk *chunk = pages ? new_chunk(pages) : NULL;
    if (chunk && !pin(chunk)) {
        delete_chunk(chunk);
        return NULL;
    }
    if (chunk) {
        chunk->next = chunks;
        chunks = chunk;
        free_count += pages;
    }
    return chunk;
}

size_t host_copy_free_pages(void)
{
    return free_count;
}

void host_copy_expect(size_t count)
{
    expected_count = count;
    size_t lacking = count - at_most(count, free_count);
    status->copy.host_wanted = lacking && !is_in_trial ? (total_count + lacking) * PAGE_BYTES : 0;
}

bool host_copy_take(struct page *page)
{
    if (!free_count)
        filling = add_chunk();
    else if (!filling || filling->used == filling->pages)
        for (filling = chunks; filling->used == filling->pages;)
            filling = filling->next;
    if (!filling)
        return false;
    size_t index = 0;
    while (filling->owners[index])
        index++;
    filling->owners[index] = page;
    filling->used++;
    free_count--;
    expected_count -= expected_count > 0;
    page->chunk = filling;
    page->copy = filling->start + index * PAGE_BYTES;
    return true;
}

void host_copy_return(struct page *page)
{
    if (!page->copy)
        return;
    page->chunk->owners[(size_t)(page->copy - page->chunk->start) / PAGE_BYTES] = NULL;
    page->chunk->used--;
    free_count++;
    page->copy = NULL;
    page->is_in_ram = false;
}

static bool has_transit(void)
{
    size_t pages = at_most(MOST_TRANSIT_PAGES, gpu_slice_bytes() / PAGE_BYTES / 4);
    if (!transit)
        transit = new_chunk(pages < FEWEST_TRANSIT_PAGES ? FEWEST_TRANSIT_PAGES : pages);
    return transit || fail(PARK_NOT_NOW, "it cannot map host memory for the copy");
}

char *host_copy_transit(size_t *pages)
{
    if (!has_transit() || !pin(transit))
        return NULL;
    *pages = transit->pages;
    return transit->start;
}

static bool is_only_copy(const struct page *page)
{
    return page && page->is_parked && !page->is_on_disk;
}

static enum loss loss_of(const struct host_chunk *chunk)
{
    enum loss loss = chunk->used ? OLD_PAGES : NOTHING;
    for (size_t i = 0; i < chunk->pages; i++) {
        if (is_only_copy(chunk->owners[i]))
            return ONLY_COPY;
        if (chunk->owners[i] && chunk->owners[i]->was_chosen)
            loss = CHOSEN_PAGES;
    }
    return loss;
}

static bool write_to_file(const struct host_chunk *chunk)
{
    struct page_io pages[MOST_PAGES_A_CHUNK];
    size_t count = 0;
    for (size_t i = 0; i < chunk->pages; i++)
        if (is_only_copy(chunk->owners[i]))
            pages[count++] = (struct page_io){chunk->owners[i], chunk->owners[i]->copy};
    return !count || (has_transit() && spill_write(pages, count));
}

/* A chunk that the driver does not let go of is kept. */
static void shrink_losing(enum loss most, uint64_t keep)
{
    for (struct host_chunk **link = &chunks, *chunk; (chunk = *link);) {
        if (status->park.copy_bytes <= keep || (most == ONLY_COPY && status->guard.waiting_since))
            return;
        if (loss_of(chunk) > most) {
            link = &chunk->next;
            continue;
        }
        if (!write_to_file(chunk) || !unpin(chunk))
            return;
        for (size_t i = 0; i < chunk->pages; i++)
            if (chunk->owners[i])
                host_copy_return(chunk->owners[i]);
        *link = chunk->next;
        free_count -= chunk->pages;
        delete_chunk(chunk);
    }
}

void host_copy_shrink(uint64_t keep, bool may_write)
{
    filling = NULL;
    enum loss most = may_write && spill_is_open() ? ONLY_COPY : CHOSEN_PAGES;
    for (enum loss loss = NOTHING; loss <= most; loss++)
        shrink_losing(loss, keep);
    if (transit && !status->copy.disk_bytes && unpin(transit)) {
        delete_chunk(transit);
        transit = NULL;
    }
}

void host_copy_write(uint64_t bytes)
{
    uint64_t until = status->store.bytes_to_disk + bytes;
    for (const struct host_chunk *chunk = chunks; chunk && spill_is_open(); chunk = chunk->next)
        if (status->store.bytes_to_disk >= until || status->guard.waiting_since ||
            !write_to_file(chunk))
            return;
}

void host_copy_publish(void)
{
    size_t spare = 0, unwritten = 0;
    for (const struct host_chunk *chunk = chunks; chunk; chunk = chunk->next)
        *(loss_of(chunk) == ONLY_COPY ? &unwritten : &spare) += chunk->pages;
    status->spare_copy_bytes = spare * PAGE_BYTES;
    status->unwritten_copy_bytes = unwritten * PAGE_BYTES;
}

bool host_copy_pin(const struct page *page)
{
    return !page->copy || pin(page->chunk);
}

bool host_copy_unpin(bool has_context)
{
    bool done = true;
    for (struct host_chunk *chunk = chunks; chunk; chunk = chunk->next) {
        chunk->is_pinned &= has_context;
        done &= unpin(chunk);
    }
    if (transit)
        transit->is_pinned &= has_context;
    return (!transit || unpin(transit)) && done;
}

bool host_copy_is_pinned(void)
{
    for (struct host_chunk *chunk = chunks; chunk; chunk = chunk->next)
        if (chunk->is_pinned)
            return true;
    return transit && transit->is_pinned;
}

void host_copy_reset_in_child(void)
{
    chunks = transit = filling = NULL;
    free_count = total_count = expected_count = 0;
}
