/* The pinned host memory that holds the copied pages. It grows in chunks, and goes back whole. */
#include "park.h"

#include <stdlib.h>
#include <sys/mman.h>

#define MOST_PAGES_A_CHUNK 256
#define SMALL_PAGE (4 * KIB)

struct chunk {
    struct chunk *next;
    char *mapping, *start; /* the mapping has one more page, so that `start` can be aligned */
    size_t pages;
    _Atomic size_t next_to_touch;
};

static struct chunk *chunks;
static char **free_pages; /* it has room for every page */
static size_t free_count, total_count;

bool host_copy_may_hold(size_t count)
{
    size_t total = total_count + (count > free_count ? count - free_count : 0);
    return total == total_count || total * PAGE_BYTES <= status->park.host_limit ||
           fail(PARK_NOT_NOW, "its host copy would take %zu MiB, and there is room for %zu MiB",
                total * PAGE_BYTES / MIB, (size_t)status->park.host_limit / MIB);
}

static void touch_pages(void *argument)
{
    struct chunk *chunk = argument;
    for (size_t page; (page = chunk->next_to_touch++) < chunk->pages;)
        for (size_t at = 0; at < PAGE_BYTES; at += SMALL_PAGE)
            ((volatile char *)chunk->start)[page * PAGE_BYTES + at] = 0;
}

static void delete_chunk(struct chunk *chunk)
{
    munmap(chunk->mapping, (chunk->pages + 1) * PAGE_BYTES);
    free(chunk);
}

static bool add_chunk(size_t pages)
{
    size_t bytes = (pages + 1) * PAGE_BYTES;
    char **longer = realloc(free_pages, (total_count + pages) * sizeof *longer);
    free_pages = longer ? longer : free_pages;
    struct chunk *chunk = longer ? malloc(sizeof *chunk) : NULL;
    char *mapping = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!chunk || mapping == MAP_FAILED || madvise(mapping, bytes, MADV_DONTFORK) != 0) {
        if (mapping != MAP_FAILED)
            munmap(mapping, bytes);
        free(chunk);
        return fail(PARK_NOT_NOW, "it cannot map host memory for the copy");
    }
    char *start = mapping + PAGE_BYTES - (uintptr_t)mapping % PAGE_BYTES;
    *chunk = (struct chunk){chunks, mapping, start, pages, 0};
    madvise(mapping, bytes, MADV_HUGEPAGE);
    madvise(mapping, bytes, MADV_DONTDUMP);
    on_every_cpu(touch_pages, chunk);
    if (!gpu_pin(start, pages * PAGE_BYTES)) {
        delete_chunk(chunk);
        return false;
    }
    chunks = chunk;
    total_count += pages;
    status->park.copy_bytes = total_count * PAGE_BYTES;
    while (pages--)
        host_copy_return_page(start + pages * PAGE_BYTES);
    return true;
}

char *host_copy_take_page(size_t expected)
{
    if (!free_count && !add_chunk(expected < MOST_PAGES_A_CHUNK ? expected : MOST_PAGES_A_CHUNK))
        return NULL;
    return free_pages[--free_count];
}

void host_copy_return_page(char *page)
{
    if (page)
        free_pages[free_count++] = page;
}

static int highest_first(const void *one, const void *other)
{
    uintptr_t a = (uintptr_t)*(char *const *)one, b = (uintptr_t)*(char *const *)other;
    return (a < b) - (a > b);
}

void host_copy_sort_free_pages(void)
{
    if (free_count)
        qsort(free_pages, free_count, sizeof *free_pages, highest_first);
}

/* A chunk that the driver does not let go of is kept, and is never used again. */
void host_copy_drop(bool is_pinned)
{
    for (struct chunk **link = &chunks, *chunk; (chunk = *link);) {
        if (is_pinned && !gpu_unpin(chunk->start)) {
            link = &chunk->next;
            continue;
        }
        *link = chunk->next;
        total_count -= chunk->pages;
        delete_chunk(chunk);
    }
    free_count = 0;
    status->park.copy_bytes = total_count * PAGE_BYTES;
}

void host_copy_reset_in_child(void)
{
    chunks = NULL;
    free_pages = NULL;
    free_count = total_count = 0;
}
