/* Keeps a store for each image that the driver has mapped, and takes copies to the right one. */
#include "image.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define MAX_STORES 256
#define CHUNKS_FOR_ROUNDING 2

static struct store stores[MAX_STORES];
/* Any thread's memcpy reads these two, so they are apart from the stores. */
static struct {
    _Atomic uintptr_t start, end;
} ranges[MAX_STORES];
static _Atomic size_t store_count; /* up to the last one that is in use */

static bool was_written; /* in this step */
static bool was_closed;

struct store *store_find(const void *address, size_t bytes)
{
    for (size_t i = 0; i < store_count; i++)
        if ((uintptr_t)address < ranges[i].end && (uintptr_t)address + bytes > ranges[i].start)
            return &stores[i];
    return NULL;
}

static void publish_ranges(void)
{
    uintptr_t first = 0;
    size_t first_bytes = 0, all_bytes = 0;
    for (size_t i = store_count; i-- > 0;) {
        if (stores[i].chunks) {
            first = ranges[i].start;
            all_bytes += first_bytes = ranges[i].end - first;
        }
    }
    status->image_address = first;
    status->image_bytes = first_bytes;
    status->all_images_bytes = all_bytes;
}

struct store *store_open(char *base, size_t bytes, size_t staged_bytes, bool sparse)
{
    size_t at = store_count, count = round_up(bytes, CHUNK) / CHUNK;
    size_t pages_bytes = round_up(bytes, (size_t)getpagesize());
    size_t offset = at ? stores[at - 1].file_offset + stores[at - 1].chunk_count * CHUNK : 0;
    if (at == MAX_STORES || !disk_has_room(offset + pages_bytes))
        return NULL;
    struct chunk *chunks = mmap(NULL, count * sizeof *chunks, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (chunks == MAP_FAILED)
        return NULL;
    for (size_t index = 0; index * CHUNK < staged_bytes; index++)
        chunks[index].marks = MARK_STAGING | MARK_STAGED;
    stores[at] = (struct store){.base = base, .bytes = pages_bytes, .file_offset = offset,
                                .chunks = chunks, .chunk_count = count,
                                .staged_bytes = staged_bytes, .is_sparse = sparse,
                                .chunks_given_memory = round_up(staged_bytes, CHUNK) / CHUNK};
    ranges[at].start = (uintptr_t)base;
    ranges[at].end = (uintptr_t)base + bytes;
    store_count++;
    was_written = true;
    publish_ranges();
    return &stores[at];
}

void store_close_range(const char *address, size_t bytes)
{
    copy_finish();
    for (struct store *store; (store = store_find(address, bytes));) {
        disk_remove(store, address, bytes);
        ranges[store - stores].end = 0;
        munmap(store->chunks, store->chunk_count * sizeof *store->chunks);
        free(store->packings);
        *store = (struct store){0};
        was_closed = true;
    }
    while (store_count && !stores[store_count - 1].chunks)
        store_count--;
    if (!store_count)
        status->store.image_ram_bytes = 0;
    publish_ranges();
}

/* How many more chunks may get memory. None has been counted for what is parked, but staging and
 * huge pages reach into that from the data beside it. An image with a file has its own budget. */
static size_t chunks_to_spare(void)
{
    size_t parked = status->park.parked_bytes, all = status->all_images_bytes, given = 0;
    if (!parked || disk_is_open())
        return SIZE_MAX;
    for (size_t i = 0; i < store_count; i++)
        given += stores[i].chunks_given_memory;
    size_t counted = (all > parked ? all - parked : 0) / CHUNK + CHUNKS_FOR_ROUNDING;
    return counted > given ? counted - given : 0;
}

/* Gives back the zeros so far, which makes room for the rest of the data. That is copied slowly. */
static void go_on_with_small_pages(void)
{
    copy_finish();
    for (struct store *store = stores; store < stores + store_count; store++) {
        if (store->is_sparse && !store->takes_small_pages) {
            store->takes_small_pages = true;
            store->staging_end = 0;
            madvise(store->base, store->bytes, MADV_NOHUGEPAGE);
            release_zeros(store);
        }
    }
}

void store_write(struct store *store, char *to, const char *from, size_t bytes)
{
    if (store->is_sparse && !store->takes_small_pages && !chunks_to_spare())
        go_on_with_small_pages();
    size_t first = chunk_of(store, to), last = chunk_of(store, to + bytes - 1);
    disk_before_write(store, to, bytes);
    was_written = true;
    for (size_t index = first; index <= last; index++)
        stop_staging_chunk(store, index);
    bool is_staged = to < store->base + store->staged_bytes;
    copy_piece(to, from, bytes, is_staged ? TO_HOST : TO_HOST_WHILE_STAGING,
               store->is_sparse ? store : NULL);
    if (store->is_sparse)
        plan_staging(store, last, bytes, chunks_to_spare());
}

void store_read(struct store *store, char *to, const char *from, size_t bytes)
{
    /* Each empty chunk is then read as one huge page of zeros, which all processes share. */
    if (!store->was_read && store->is_sparse && enabled(OPTION_HUGE_ZERO_PAGE))
        madvise(store->base, store->bytes, MADV_HUGEPAGE);
    store->was_read = true;
    for (size_t done = 0, part; (part = bytes - done); done += part) {
        const char *source = disk_read(store, from + done, &part);
        copy_piece(to + done, source, part, TO_GPU, NULL);
    }
}

void store_finish_step(void)
{
    copy_finish();
    disk_finish(stores, store_count, was_written);
    size_t ram_bytes = 0;
    for (struct store *store = stores; store < stores + store_count; store++) {
        store->staging_end = 0;
        /* Otherwise the kernel would in time merge the remaining pages into huge ones again. */
        if (store->is_sparse && (was_written || store->was_read))
            madvise(store->base, store->bytes, MADV_NOHUGEPAGE);
        if (was_written)
            ram_bytes += store->is_sparse ? release_zeros(store) : store->bytes;
        store->was_read = false;
    }
    if (was_written)
        status->store.image_ram_bytes = ram_bytes;
    if (was_closed && !store_count)
        disk_close();
    was_written = was_closed = false;
}

void store_spill(void)
{
    for (struct store *store = stores; store < stores + store_count; store++) {
        for (size_t index = 0; index < store->chunk_count; index++)
            if (store->chunks[index].place == IN_MEMORY)
                store->chunks[index].place = UNDECIDED;
        store->is_sparse = store->chunks != NULL;
    }
    was_written = store_count > 0;
    store_finish_step();
}

void store_save(int fd)
{
    disk_save(fd, stores, store_count);
    if (status->save.holds_image)
        status->store.image_ram_bytes = 0;
}

void store_verify(void)
{
    disk_verify(stores, store_count);
}

void store_reset_in_child(void)
{
    store_count = 0;
    was_written = was_closed = false;
}
