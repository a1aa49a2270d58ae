/* Parks a scratch allocation and brings it back, before any of the application's is touched. */
#include "park.h"

#include <stdlib.h>
#include <string.h>

#define SCRATCH_BYTES SMALLEST_PARKED
#define WORDS (SCRATCH_BYTES / sizeof(uint64_t))
#define WORDS_A_PAGE (PAGE_BYTES / sizeof(uint64_t))

static uint64_t scratch;

static bool is_scratch(const struct allocation *allocation)
{
    return is_parkable(allocation) && allocation->mapping.base == scratch;
}

static bool holds(bool condition, const char *otherwise)
{
    return condition || fail(PARK_IMPOSSIBLE, "in a trial, %s", otherwise);
}

/* Every page but the second has data. Then one bit changes, and only its page may be copied. */
static bool round_trip(struct allocation_list list, uint64_t *written, uint64_t *read)
{
    const size_t pages_with_data = page_count(*list.items) - 1;
    for (size_t i = 0; i < WORDS; i++)
        written[i] = i / WORDS_A_PAGE == 1 ? 0 : (i + 1) * 0x9E3779B97F4A7C15;
    if (!gpu_copy_now(scratch, (uintptr_t)written, SCRATCH_BYTES) || !survey(list) ||
        !holds((*list.items)->cost == 2 * pages_with_data, "zeros were not told from data") ||
        !copy_out(list, true) || !bring_back(list, 0))
        return false;
    written[WORDS - 1] ^= 1ULL << 63;
    return gpu_copy_now(scratch + SCRATCH_BYTES - 8, (uintptr_t)&written[WORDS - 1], 8) &&
           survey(list) &&
           holds((*list.items)->cost == pages_with_data + 1, "a changed bit went unnoticed") &&
           copy_out(list, true) && bring_back(list, 0) &&
           gpu_copy_now((uintptr_t)read, scratch, SCRATCH_BYTES) &&
           holds(!memcmp(read, written, SCRATCH_BYTES), "the data came back changed");
}

bool prove_round_trip(void)
{
    if (!gpu_allocate(&scratch, SCRATCH_BYTES))
        return false;
    struct allocation_list list = list_allocations(is_scratch);
    uint64_t *written = malloc(2 * SCRATCH_BYTES);
    bool is_proven = (written && list.items) || fail(PARK_NOT_NOW, "it is out of host memory");
    is_proven = is_proven && holds(list.count == 1, "the driver allocated in an unknown way") &&
                round_trip(list, written, written + WORDS);
    free(written);
    is_proven &= gpu_free(scratch);
    for (size_t i = 0; i < list.count; i++) {
        struct allocation *made = list.items[i];
        is_proven &= holds(made->is_freed, "the driver freed in an unknown way");
        made->is_freed = true;
        discard_pages(made);
    }
    end_listing(list);
    return is_proven;
}
