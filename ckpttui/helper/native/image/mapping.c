/* Maps and unmaps images. It stages one ahead of time if asked, and frees it in the background. */
#include "image.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define RELEASE_CHUNK (64 * MIB)
#define POLL_INTERVAL 100000 /* ns */

struct region {
    char *base;
    size_t bytes;
};

static struct region spare; /* mapped for the next checkpoint, and perhaps larger than staged */

static struct {
    struct region region;
    bool holds_old_data;
    _Atomic size_t next;
    _Atomic size_t threads;
} staging;

static struct {
    struct region region;
    _Atomic size_t threads;
} release;

static size_t whole_pages(size_t bytes)
{
    return round_up(bytes, (size_t)getpagesize());
}

static bool start_counted_thread(_Atomic size_t *threads, void *(*run)(void *))
{
    pthread_t thread;
    ++*threads;
    status->busy_threads++;
    if (start_thread(&thread, run, NULL))
        return pthread_detach(thread), true;
    status->busy_threads--;
    --*threads;
    return false;
}

static void *end_counted_thread(_Atomic size_t *threads)
{
    status->busy_threads--;
    --*threads;
    return NULL;
}

static void await_threads(_Atomic size_t *threads)
{
    while (*threads)
        pause_for(POLL_INTERVAL);
}

static void fault_in(char *start, size_t bytes)
{
    /* Writes, unlike MADV_POPULATE_WRITE, take no process-wide mmap lock on recent kernels. */
    size_t page = (size_t)getpagesize();
    for (size_t offset = 0; offset < bytes; offset += page)
        ((volatile char *)start)[offset] = 0;
}

static void stage_chunks(void)
{
    size_t offset;
    while ((offset = atomic_fetch_add(&staging.next, HUGE_PAGE)) < staging.region.bytes) {
        size_t left = staging.region.bytes - offset;
        size_t bytes = left < HUGE_PAGE ? left : HUGE_PAGE;
        if (staging.holds_old_data)
            memset(staging.region.base + offset, 0, bytes);
        else
            fault_in(staging.region.base + offset, bytes);
        status->staged_bytes += bytes;
    }
}

static void *run_stager(void *unused)
{
    (void)unused;
    become_helper_thread();
    stage_chunks();
    return end_counted_thread(&staging.threads);
}

static size_t staging_threads(void)
{
    return enabled(OPTION_PARALLEL_STAGING) ? usable_cpus() : 1;
}

static void start_staging(struct region region, bool holds_old_data, size_t threads)
{
    staging.region = region;
    staging.holds_old_data = holds_old_data;
    staging.next = 0;
    while (threads-- && start_counted_thread(&staging.threads, run_stager))
        continue;
}

/* This thread stages too, so staging ends even if no other thread could be started. */
static void finish_staging(void)
{
    stage_chunks();
    await_threads(&staging.threads);
    staging.region.bytes = 0;
}

static void *run_releaser(void *unused)
{
    (void)unused;
    become_helper_thread();
    /* It unmaps in parts, so that the application's own mmap calls are not held up for long. */
    for (size_t left = release.region.bytes; left;) {
        size_t bytes = left % RELEASE_CHUNK ? left % RELEASE_CHUNK : RELEASE_CHUNK;
        left -= bytes;
        munmap(release.region.base + left, bytes);
    }
    return end_counted_thread(&release.threads);
}

static int release_in_background(struct region region)
{
    await_threads(&release.threads);
    release.region = region;
    bool started = start_counted_thread(&release.threads, run_releaser);
    return started ? 0 : munmap(region.base, region.bytes);
}

static void advise(struct region region)
{
    if (enabled(OPTION_HUGE_PAGES))
        madvise(region.base, region.bytes, MADV_HUGEPAGE);
    /* A child has no use for it, and one forked before a late release would keep it for ever. */
    madvise(region.base, region.bytes, MADV_DONTFORK);
}

/* Address space that starts on a huge page. The base is NULL if there is none. */
static struct region reserve(size_t bytes)
{
    bytes = whole_pages(bytes);
    char *wide = mmap(NULL, bytes + HUGE_PAGE, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (wide == MAP_FAILED)
        return (struct region){NULL, 0};

    struct region region = {(char *)round_up((uintptr_t)wide, HUGE_PAGE), bytes};
    size_t head = (size_t)(region.base - wide);
    if (head)
        munmap(wide, head);
    munmap(region.base + bytes, HUGE_PAGE - head);
    advise(region);
    return region;
}

void image_release_spare(void)
{
    if (!spare.base)
        return;
    staging.next = staging.region.bytes;
    finish_staging();
    release_in_background(spare);
    spare = (struct region){NULL, 0};
    status->spare_bytes = 0;
}

void image_prepare(size_t bytes)
{
    if (status->image_bytes || bytes <= status->spare_bytes)
        return;
    size_t staged = status->spare_bytes / HUGE_PAGE * HUGE_PAGE;
    if (bytes <= spare.bytes) {
        finish_staging();
    } else {
        image_release_spare();
        await_threads(&release.threads);
        /* The process runs on until it is locked, so leave it room to grow. */
        spare = reserve(bytes + bytes / 8);
        staged = 0;
    }
    if (!spare.base)
        return;
    status->spare_bytes = bytes;
    status->staged_bytes = staged;
    start_staging((struct region){spare.base + staged, bytes - staged}, false, staging_threads());
}

/* The spare, cut to size, and how much of it is staged. The base is NULL if it is too small. */
static struct region take_spare(size_t bytes, size_t *staged)
{
    struct region taken = {spare.base, whole_pages(bytes)};
    if (spare.bytes < taken.bytes)
        return (struct region){NULL, 0};
    finish_staging();
    if (spare.bytes > taken.bytes)
        release_in_background((struct region){spare.base + taken.bytes, spare.bytes - taken.bytes});
    *staged = status->spare_bytes < bytes ? status->spare_bytes / HUGE_PAGE * HUGE_PAGE : bytes;
    spare = (struct region){NULL, 0};
    status->spare_bytes = 0;
    return taken;
}

/* An image that is kept between cycles holds all its memory anyway. What is parked reads as zeros,
 * and no host memory has been counted for that. */
static bool wants_sparse_image(void)
{
    return disk_is_open() || status->park.parked_bytes ||
           (enabled(OPTION_SPARSE) && !enabled(OPTION_KEEP_IMAGE));
}

/* Sets `populated` to the bytes, from its start, that have memory. */
static void *map_and_stage(void *address, size_t bytes, int flags, size_t *populated)
{
    bool sparse = wants_sparse_image();
    size_t staged = 0;
    struct region region = address ? (struct region){NULL, 0} : take_spare(bytes, &staged);
    if (!region.base) {
        image_release_spare();
        await_threads(&release.threads); /* never two images' worth of memory at once */
        if (!address && enabled(OPTION_HUGE_PAGES | OPTION_PARALLEL_STAGING))
            region = reserve(bytes);
    }
    *populated = sparse ? staged : bytes;
    if (!region.base)
        return mmap(address, bytes, PROT_READ | PROT_WRITE, sparse ? flags & ~MAP_POPULATE : flags,
                    -1, 0);
    if (sparse)
        return region.base;

    status->staged_bytes = staged;
    size_t threads = bytes - staged > 4 * HUGE_PAGE ? staging_threads() - 1 : 0;
    start_staging((struct region){region.base + staged, bytes - staged}, false, threads);
    finish_staging();
    return region.base;
}

void *image_map(void *address, size_t bytes, int flags)
{
    if (flags & MAP_FIXED)
        store_close_range(address, whole_pages(bytes));
    size_t populated;
    void *base = map_and_stage(address, bytes, flags, &populated);
    if (base == MAP_FAILED)
        return base;
    struct store *store = store_open(base, bytes, populated, wants_sparse_image());
    if (!store) {
        munmap(base, bytes);
        errno = ENOMEM;
        return MAP_FAILED;
    }
    store->is_at_fixed_address = address != NULL;
    return base;
}

int image_unmap(void *address, size_t bytes)
{
    struct region region = {address, whole_pages(bytes)};
    const struct store *store = store_find(address, bytes);
    bool is_part = store && (store->base != address || store->bytes != region.bytes);
    /* The driver may map something else at an address of its own choice, so that goes at once. */
    bool at_once = is_part || (store && store->is_at_fixed_address);
    store_close_range(address, region.bytes);
    if (at_once)
        return munmap(address, bytes);

    if (enabled(OPTION_KEEP_IMAGE) && !spare.base) {
        spare = region;
        advise(spare);
        status->spare_bytes = bytes;
        status->staged_bytes = 0;
        /* The driver asks for zeroed memory, and may rely on it. */
        start_staging(region, true, staging_threads());
        return 0;
    }
    if (!enabled(OPTION_LATE_RELEASE))
        return munmap(address, bytes);
    madvise(address, bytes, MADV_DONTFORK);
    return release_in_background(region);
}

void image_reset_in_child(void)
{
    spare = staging.region = (struct region){NULL, 0};
    staging.threads = release.threads = 0;
}
