/* Makes allocations as slices, and moves them at random with host memory and the disk short. */
#include "parkable_gpu.h"

#include <fcntl.h>
#include <stdlib.h>

#define SLICE SMALLEST_PARKED
#define LARGE (5 * SLICE + 2 * PAGE_BYTES)
#define PAGES (LARGE / PAGE_BYTES)

static const char *directory;
static uint64_t *large, expected[PAGES];

static void claim_as_sharer(void)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", status_fd);
    assert(fcntl(open(path, O_RDONLY), F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK}) == 0);
    status->gpus[0].uuid[0] = uuid[0];
    status->gpus[0].uuid[1] = uuid[1];
    status->room.timeout = MILLISECOND;
    status->copy.may_park = status->copy.may_slice = true;
}

static void set_page(size_t page, uint64_t word)
{
    large[page * WORDS_A_PAGE] = expected[page] = word;
}

static void check_pages(const uint64_t *at)
{
    for (size_t page = 0; page < PAGES; page++)
        assert(at[page * WORDS_A_PAGE] == expected[page]);
}

static size_t largest_object(void)
{
    return object_with(handle_of(block_at((uintptr_t)large)))->bytes;
}

static void allocate_large(bool with_handle)
{
    static const int on_device[] = {1, 0, 1, 0};
    assert((with_handle ? cuMemCreate(&large, LARGE, on_device, 0)
                        : cuMemAlloc_v2(&large, LARGE)) == 0);
    for (size_t page = 0; page < PAGES; page++)
        set_page(page, page + 1);
}

static void come_back(void)
{
    assert(run(COMMAND_UNPARK, 0) == PARK_DONE);
    check_pages(large);
}

static void only_the_cheapest_slices_move(void)
{
    for (size_t page = 8; page < 12; page++)
        set_page(page, 0);
    int64_t before = free_bytes;
    assert(park(SLICE + 1) == PARK_DONE && free_bytes == before + (int64_t)(2 * SLICE));
    assert(status->park.copy_bytes == SLICE && status->bytes_to_host == SLICE);
    come_back();
    for (size_t page = 0; page < PAGES; page++)
        set_page(page, 100 + page);
    assert(park(SLICE) == PARK_DONE && status->park.copy_bytes == SLICE);
    come_back();
}

/* The first slice of data comes in, two of zeros are made beside it, and the room is used up. All
 * three count as back. A kernel brings the rest in, as in a switch. */
static void no_slice_keeps_room_while_parked(void)
{
    for (size_t page = 0; page < PAGES; page++)
        set_page(page, page == 0 || page == 4 ? 300 + page : 0);
    assert(park(LARGE) == PARK_DONE && status->park.parked_bytes == LARGE);
    int64_t taken = free_bytes - (LEAST_FREE + 3 * SLICE);
    free_bytes -= taken;
    assert(run(COMMAND_UNPARK, MILLISECOND) == PARK_NO_ROOM);
    assert(status->park.parked_bytes == LARGE - 3 * SLICE && free_bytes == LEAST_FREE);
    free_bytes += taken;
    assert(run(COMMAND_UNPARK, MILLISECOND) == PARK_DONE);
    check_pages(large);
}

/* A park begins with slices that were zeros at the last one, before it digests the others. */
static void a_slice_that_is_no_longer_zeros_keeps_its_data(void)
{
    for (size_t page = 0; page < PAGES; page++)
        set_page(page, 0);
    assert(park(LARGE) == PARK_DONE);
    come_back();
    set_page(1, 400);
    assert(park(4 * SLICE) == PARK_DONE && status->park.parked_bytes == LARGE - SLICE);
    come_back();
}

/* The driver's checkpoint does this with cuMemCreate's memory. */
static void a_second_mapping_sees_every_slice(void)
{
    struct uvm_map map = mapping_of(block_at((uintptr_t)large));
    map.base = (uintptr_t)reserve(NULL, LARGE);
    standin_ioctl(-1, UVM_MAP, &map);
    assert(!map.status);
    check_pages((void *)map.base);
    standin_ioctl(-1, UVM_FREE_RANGE, (uint64_t[2]){map.base});
}

static void a_full_card_leaves_no_slice_behind(void)
{
    int64_t taken = free_bytes - (LARGE - PAGE_BYTES);
    void *address;
    free_bytes -= taken;
    status->copy.only_caps = true; /* so that the call reaches the driver */
    assert(cuMemAlloc_v2(&address, LARGE) == CUDA_ERROR_OUT_OF_MEMORY);
    status->copy.only_caps = false;
    assert(free_bytes == LARGE - PAGE_BYTES);
    free_bytes += taken;
}

static void with_little_room(unsigned round)
{
    for (int changes = rand() % 12; changes--;)
        set_page((size_t)rand() % PAGES, rand() % 3 ? (uint64_t)rand() : 0);
    if (!spill_is_open())
        spill_open(open(directory, O_TMPFILE | O_RDWR, 0600));
    status->park.host_limit = (uint64_t)rand() % PAGES * PAGE_BYTES;
    status->copy.disk_limit = round % 4 == 3 ? (uint64_t)rand() % 4 * PAGE_BYTES : TOTAL;
    status->copy.has_answered = true;
    status->copy.keep_bytes = (uint64_t)rand() % LARGE;
    enum park_result result = park(1 + (uint64_t)rand() % LARGE);
    assert(result == PARK_DONE || (round % 4 == 3 && strstr(status->park_problem, "nor the disk")));
    if (round % 3 == 0)
        run(COMMAND_SHRINK_COPY, (uint64_t)rand() % SLICE);
    come_back();
    assert(status->park.copy_bytes <= status->copy.keep_bytes + SLICE || result != PARK_DONE);
}

static void everything_fits_on_disk(void)
{
    assert(run(COMMAND_DROP_COPY, 0) == PARK_DONE && !status->copy.disk_bytes && !spill_is_open());
    spill_open(open(directory, O_TMPFILE | O_RDWR, 0600));
    for (size_t page = 0; page < PAGES; page++)
        set_page(page, 200 + page);
    status->park.host_limit = 0;
    status->copy.disk_limit = TOTAL;
    uint64_t written = status->store.bytes_to_disk;
    for (int round = 0; round < 2; round++) { /* the second time, the file has every page already */
        assert(park(LARGE) == PARK_DONE && status->park.copy_bytes < SLICE);
        assert(status->copy.disk_bytes == LARGE && status->store.bytes_to_disk == written + LARGE);
        come_back();
    }
    assert(run(COMMAND_DROP_COPY, 0) == PARK_DONE && !status->park.copy_bytes);
}

static void *answer_late(void *unused)
{
    while (!status->copy.host_wanted)
        pause_for(MILLISECOND);
    pause_for(400 * MILLISECOND);
    status->park.host_limit = TOTAL;
    status->copy.has_answered = true;
    return unused;
}

static void a_late_answer_sends_nothing_to_disk(void)
{
    pthread_t thread;
    spill_open(open(directory, O_TMPFILE | O_RDWR, 0600));
    status->park.host_limit = status->copy.has_answered = 0;
    pthread_create(&thread, NULL, answer_late, NULL);
    assert(park(LARGE) == PARK_DONE && !status->copy.disk_bytes);
    pthread_join(thread, NULL);
    come_back();
    assert(run(COMMAND_DROP_COPY, 0) == PARK_DONE);
}

static void *export_both(void *by_handle)
{
    prctl(PR_SET_NAME, "application");
    status->copy.memory_ceiling = 1;
    assert(cuIpcGetMemHandle(NULL, large) == CUDA_ERROR_OUT_OF_MEMORY && largest_object() == SLICE);
    check_pages(large);
    strcpy(status->spill_directory, directory);
    uint64_t written = status->store.bytes_to_disk;
    assert(cuIpcGetMemHandle(NULL, (char *)large + 3 * SLICE) == 0 && largest_object() == LARGE);
    assert(status->store.bytes_to_disk == written + LARGE && !spill_is_open());
    check_pages(large);
    status->copy.memory_ceiling = 0;
    assert(status->copy.sliced_bytes == LARGE && status->park.parkable_bytes == LARGE);
    large = by_handle;
    assert(cuMemExportToShareableHandle(NULL, large) == 0 && largest_object() == LARGE);
    check_pages(large);
    return NULL;
}

static void only_what_is_exported_is_made_whole(void)
{
    pthread_t thread;
    allocate_large(true);
    void *by_handle = large;
    allocate_large(false);
    int errors = dup(STDERR_FILENO);
    dup2(open("/dev/null", O_WRONLY), STDERR_FILENO); /* the refusal is explained there */
    assert(pthread_create(&thread, NULL, export_both, by_handle) == 0);
    pthread_join(thread, NULL);
    dup2(errors, STDERR_FILENO);
    assert(!status->copy.sliced_bytes && !status->park.copy_bytes);
}

static void *allocate_first(void *unused)
{
    prctl(PR_SET_NAME, "application");
    allocate_large(false);
    return unused;
}

int main(int count, char **arguments)
{
    assert(count == 2);
    directory = arguments[1];
    has_context = true;
    start_gpu();
    become_service_thread();

    /* One that was made whole comes back as slices, though the other side of a switch has taken
     * all the room that it may. */
    allocate_large(false);
    assert(park(1) == PARK_DONE);
    come_back();
    claim_as_sharer();
    int64_t taken = free_bytes - LEAST_FREE;
    free_bytes -= taken;
    assert(largest_object() == LARGE && park(1) == PARK_DONE && status->park.parked_bytes == LARGE);
    free_bytes += taken;
    come_back();
    assert(largest_object() == SLICE && run(COMMAND_DROP_COPY, 0) == PARK_DONE);
    int64_t before = free_bytes + LARGE;
    assert(cuMemFree_v2(large) == 0 && free_bytes == before);

    pthread_t thread;
    assert(pthread_create(&thread, NULL, allocate_first, NULL) == 0 && !pthread_join(thread, NULL));
    assert(largest_object() == SLICE && status->copy.sliced_bytes == LARGE);
    status->bytes_to_host = 0;
    only_the_cheapest_slices_move();
    no_slice_keeps_room_while_parked();
    a_slice_that_is_no_longer_zeros_keeps_its_data();
    a_full_card_leaves_no_slice_behind();
    srand(29);
    for (unsigned round = 0; round < 24; round++)
        with_little_room(round);
    everything_fits_on_disk();
    a_late_answer_sends_nothing_to_disk();
    a_second_mapping_sees_every_slice();
    assert(cuMemFree_v2(large) == 0 && free_bytes == before);
    only_what_is_exported_is_made_whole();
    puts("all cycles intact");
    return 0;
}
