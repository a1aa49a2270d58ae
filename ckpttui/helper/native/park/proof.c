/* Parks a scratch allocation and brings it back, before any of the application's is touched. */
#include "park.h"

#include <string.h>
#include <sys/mman.h>

#define SCRATCH_BYTES SMALLEST_PARKED
#define WORDS (SCRATCH_BYTES / sizeof(uint64_t))
#define WORDS_A_PAGE (PAGE_BYTES / sizeof(uint64_t))
#define SCRATCH_SLICES 2

static uint64_t scratch;

static bool is_scratch(const struct slice *slice)
{
    return is_parkable(slice) && slice->allocation->mapping.base == scratch;
}

static bool holds(bool condition, const char *otherwise)
{
    return condition || fail(PARK_IMPOSSIBLE, "in a trial, %s", otherwise);
}

static bool reads_as(const uint64_t *written, uint64_t *read)
{
    return gpu_read(read, scratch, SCRATCH_BYTES) &&
           holds(!memcmp(read, written, SCRATCH_BYTES), "the data came back changed");
}

/* Every page but the second has data. Then one bit changes, and only its page may be copied. The
 * second park moves only one slice, and the kernel brings that back. */
static bool round_trip(struct slice_list list, uint64_t *written, uint64_t *read)
{
    for (size_t i = 0; i < WORDS; i++)
        written[i] = i / WORDS_A_PAGE == 1 ? 0 : (i + 1) * 0x9E3779B97F4A7C15;
    if (!gpu_write(scratch, written, SCRATCH_BYTES) || !survey(list) ||
        !holds(pages_to_copy(list) == pages_in(SCRATCH_BYTES) - 1,
               "zeros were not told from data") ||
        !copy_out(list, true) || !bring_back(list, 0, false))
        return false;
    const struct slice_list one = {list.items, 1};
    written[WORDS - 1] ^= 1ULL << 63;
    return gpu_write(scratch + SCRATCH_BYTES - 8, &written[WORDS - 1], 8) && survey(list) &&
           holds(pages_to_copy(list) == 1, "a changed bit went unnoticed") && copy_out(one, true) &&
           bring_back(one, 0, true) && reads_as(written, read);
}

static bool allocate_scratch(bool sliced)
{
    begin_slicing(SCRATCH_BYTES, sliced ? SCRATCH_BYTES / SCRATCH_SLICES : 0);
    bool done = gpu_allocate(&scratch, SCRATCH_BYTES);
    end_slicing(0);
    return done;
}

/* Its pages keep the record from being deleted. */
static bool free_scratch(struct allocation *made)
{
    bool was_digested = made && made->pages, done = gpu_free(scratch);
    if (was_digested) {
        done &= holds(made->is_freed, "the driver freed in an unknown way");
        lock_records();
        made->is_freed = true;
        discard_pages(made);
        unlock_records(true);
    }
    return done;
}

bool prove_round_trip(bool sliced)
{
    if (!allocate_scratch(sliced))
        return false;
    uint64_t copy_before = status->park.copy_bytes;
    /* malloc() might keep this for good. */
    uint64_t *written =
        mmap(NULL, 2 * SCRATCH_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct slice_list list;
    is_in_trial = true;
    bool is_proven = list_slices(is_scratch, &list) &&
                     (written != MAP_FAILED || fail(PARK_NOT_NOW, "it is out of host memory")) &&
                     holds(list.count == (sliced ? SCRATCH_SLICES : 1),
                           "the driver allocated in an unknown way") &&
                     round_trip(list, written, written + WORDS);
    struct allocation *made = list.count ? list.items[0]->allocation : NULL;
    end_listing();
    if (is_proven && sliced)
        is_proven = make_whole(made) && reads_as(written, written + WORDS) &&
                    survey((struct slice_list){&made->slices, 1});
    is_in_trial = false;
    if (written != MAP_FAILED)
        munmap(written, 2 * SCRATCH_BYTES);
    is_proven &= free_scratch(made);
    host_copy_shrink(copy_before, false);
    return is_proven;
}
