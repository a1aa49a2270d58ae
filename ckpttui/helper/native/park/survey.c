/* Digests pages, and keeps track of which have data and where that is. */
#include "park.h"

#include <stdlib.h>
#include <string.h>

/* The time for a page, where crossing the link once takes 1. */
#define COST_OF_NEW_MEMORY 2
#define COST_OF_READING 16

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

bool digest_all(struct slice_list list, digest_user *use)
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

bool has_data_outside_ram(const struct page *page)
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

size_t pages_with_data(struct slice_list list)
{
    return count_pages(list, has_data);
}

size_t pages_of_zeros(struct slice_list list)
{
    return count_pages(list, is_zeros);
}

bool is_mostly_zeros(struct slice_list list)
{
    return pages_of_zeros(list) > pages_with_data(list);
}
