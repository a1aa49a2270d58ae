/* The image's mapping: staged ahead of time if asked, and given back late. */
#include "store.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define RELEASE_CHUNK (64 * MIB)
#define HELPER_CHECK_INTERVAL 100000 /* ns */

struct region {
    char *base;
    size_t bytes;
};

/* The driver's image, from its mmap to its munmap. Any thread's memcpy looks at these two. */
static _Atomic uintptr_t image_base;
static _Atomic size_t image_bytes;
static bool image_is_placed; /* at an address of the driver's choosing */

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

static size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

static size_t whole_pages(size_t bytes)
{
    return round_up(bytes, (size_t)getpagesize());
}

static bool start_helper(_Atomic size_t *threads, void *(*run)(void *))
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

static void *end_helper(_Atomic size_t *threads)
{
    status->busy_threads--;
    --*threads;
    return NULL;
}

static void await_helpers(_Atomic size_t *threads)
{
    while (*threads)
        pause_for(HELPER_CHECK_INTERVAL);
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
    return end_helper(&staging.threads);
}

static size_t staging_threads(void)
{
    return enabled(OPTION_PARALLEL_STAGING) ? usable_cpus() : 1;
}

static void start_staging(struct region region, bool holds_old_data, size_t helpers)
{
    staging.region = region;
    staging.holds_old_data = holds_old_data;
    staging.next = 0;
    while (helpers-- && start_helper(&staging.threads, run_stager))
        continue;
}

/* Joins in, so staging ends even if no thread could be started. */
static void finish_staging(void)
{
    stage_chunks();
    await_helpers(&staging.threads);
    staging.region.bytes = 0;
}

static void *run_releaser(void *unused)
{
    (void)unused;
    become_helper_thread();
    /* In chunks, so that the application's own mmap calls are not held up for long. */
    for (size_t left = release.region.bytes; left;) {
        size_t bytes = left % RELEASE_CHUNK ? left % RELEASE_CHUNK : RELEASE_CHUNK;
        left -= bytes;
        munmap(release.region.base + left, bytes);
    }
    return end_helper(&release.threads);
}

static int release_late(struct region region)
{
    await_helpers(&release.threads);
    release.region = region;
    return start_helper(&release.threads, run_releaser) ? 0 : munmap(region.base, region.bytes);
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
    release_late(spare);
    spare = (struct region){NULL, 0};
    status->spare_bytes = 0;
}

void image_prepare(size_t bytes)
{
    if (image_bytes || bytes <= status->spare_bytes)
        return;
    size_t staged = status->spare_bytes / HUGE_PAGE * HUGE_PAGE;
    if (bytes <= spare.bytes) {
        finish_staging();
    } else {
        image_release_spare();
        await_helpers(&release.threads);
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
        release_late((struct region){spare.base + taken.bytes, spare.bytes - taken.bytes});
    *staged = status->spare_bytes < bytes ? status->spare_bytes / HUGE_PAGE * HUGE_PAGE : bytes;
    spare = (struct region){NULL, 0};
    status->spare_bytes = 0;
    return taken;
}

/* An image that is kept between cycles holds all its memory anyway. */
static bool wants_sparse_image(void)
{
    return disk_is_open() || (enabled(OPTION_SPARSE) && !enabled(OPTION_KEEP_IMAGE));
}

/* Sets `populated` to the bytes, from its start, that have memory. */
static void *map_and_stage(void *address, size_t bytes, int flags, size_t *populated)
{
    bool sparse = wants_sparse_image();
    size_t staged = 0;
    struct region region = address ? (struct region){NULL, 0} : take_spare(bytes, &staged);
    if (!region.base) {
        image_release_spare();
        await_helpers(&release.threads); /* never two images' worth of memory at once */
        if (!address && enabled(OPTION_HUGE_PAGES | OPTION_PARALLEL_STAGING))
            region = reserve(bytes);
    }
    *populated = sparse ? staged : bytes;
    if (!region.base)
        return mmap(address, bytes, PROT_READ | PROT_WRITE, flags & ~(MAP_POPULATE * sparse), -1,
                    0);
    if (sparse)
        return region.base;

    status->staged_bytes = staged;
    size_t helpers = bytes - staged > 4 * HUGE_PAGE ? staging_threads() - 1 : 0;
    start_staging((struct region){region.base + staged, bytes - staged}, false, helpers);
    finish_staging();
    return region.base;
}

static void set_image(void *base, size_t bytes)
{
    status->image_address = image_base = (uintptr_t)base;
    status->image_bytes = image_bytes = bytes;
}

void *image_map(void *address, size_t bytes, int flags)
{
    size_t populated;
    void *base = map_and_stage(address, bytes, flags, &populated);
    if (base == MAP_FAILED)
        return base;
    if (!store_open(base, whole_pages(bytes), populated, wants_sparse_image())) {
        munmap(base, bytes);
        return MAP_FAILED;
    }
    image_is_placed = address != NULL;
    set_image(base, bytes);
    return base;
}

int image_unmap(void *address, size_t bytes)
{
    struct region region = {address, whole_pages(bytes)};
    bool known = image_bytes != 0;
    bool whole = (uintptr_t)address == image_base && region.bytes == whole_pages(image_bytes);
    set_image(NULL, 0);
    store_close();
    /* The driver may map something else where it placed the image, so that goes at once. */
    if (known && (!whole || image_is_placed))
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
    return release_late(region);
}

bool image_contains(const void *address)
{
    return (uintptr_t)address - atomic_load_explicit(&image_base, memory_order_relaxed) <
           atomic_load_explicit(&image_bytes, memory_order_relaxed);
}

void image_forget(void)
{
    image_base = image_bytes = 0;
    store_forget();
    spare = staging.region = (struct region){NULL, 0};
    staging.threads = release.threads = 0;
}
