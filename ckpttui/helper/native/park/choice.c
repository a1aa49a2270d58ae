/* Chooses which slices a park moves, and in what order. */
#include "park.h"

#include <stdlib.h>

/* Filling this many takes about as long as it does to digest and unmap a whole card. */
#define FIRST_SLICES_OF_ZEROS 16

/* By the cost for each page that comes free. Among equals, the smaller, and then by address. */
static int cheapest_first(const void *one, const void *other)
{
    const struct slice *a = *(void *const *)one, *b = *(void *const *)other;
    uint64_t for_a = a->cost * pages_in(b->bytes), for_b = b->cost * pages_in(a->bytes);
    if (for_a == for_b)
        for_a = a->bytes, for_b = b->bytes;
    if (for_a == for_b)
        for_a = a->address, for_b = b->address;
    return (for_a > for_b) - (for_a < for_b);
}

/* The chosen slices take the host memory of the others, before they take any more. */
struct slice_list choose(struct slice_list list, uint64_t bytes)
{
    qsort(list.items, list.count, sizeof *list.items, cheapest_first);
    struct slice_list chosen = {list.items, 0};
    for (uint64_t freed = 0; chosen.count < list.count && freed < bytes; chosen.count++)
        freed += pages_in(list.items[chosen.count]->bytes) * PAGE_BYTES;
    size_t lacking = pages_without_copy(chosen);
    for (size_t i = list.count; i--;) {
        bool gives_way = i >= chosen.count && host_copy_free_pages() < lacking;
        FOR_EACH_PAGE(page, list.items[i]) {
            page->was_chosen = i < chosen.count;
            if (gives_way)
                host_copy_return(page);
        }
    }
    return chosen;
}

/* Moves slices that were all zeros at their last digest to the front, up to that many bytes. */
static struct slice_list put_zeros_first(struct slice_list list, uint64_t most_bytes)
{
    struct slice_list zeros = {list.items, 0};
    for (size_t i = 0; i < list.count; i++) {
        struct slice *slice = list.items[i];
        if (!slice->allocation->pages || slice->bytes > most_bytes ||
            pages_with_data(part_of(list, i, i + 1)))
            continue;
        most_bytes -= slice->bytes;
        list.items[i] = list.items[zeros.count];
        list.items[zeros.count++] = slice;
    }
    return zeros;
}

/* The process that comes in can then use the link while the other slices are being digested. This
 * takes at most half of the bytes, since with 0 left, the rest would be copied and not parked. */
bool park_first_zeros(struct slice_list *list, uint64_t *bytes)
{
    uint64_t most_bytes = at_most(FIRST_SLICES_OF_ZEROS * gpu_slice_bytes(), *bytes / 2);
    struct slice_list zeros = put_zeros_first(*list, most_bytes);
    if (!survey(zeros))
        return false;
    zeros = put_zeros_first(zeros, most_bytes);
    *list = part_of(*list, zeros.count, list->count);
    for (size_t i = 0; i < zeros.count; i++)
        *bytes -= zeros.items[i]->bytes;
    return !zeros.count || copy_out(zeros, true);
}
