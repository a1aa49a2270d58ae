/* Gives the image memory only where it holds data.
 *
 * Memory that was never written reads as zeros and costs nothing, so zeros are simply not copied.
 * Faulting a huge page in takes far longer than copying it, so while data keeps coming, the copy
 * threads stage the next chunks between slices. What turns out to be zero is given back later.
 */
#include "image.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MOST_AHEAD 64 /* chunks */
#define AHEAD_PER_CHUNK_OF_DATA 4
/* A huge page is split only if that saves more than this, which wastes at most 3%. */
#define LEAST_WORTH_SPLITTING (CHUNK / 32)
#ifndef MADV_COLD
#define MADV_COLD 20
#endif

struct trimming {
    struct store *store;
    _Atomic size_t next, held_bytes;
};

static void mark(struct store *store, size_t index, enum mark mark)
{
    if (store->chunks[index].marks & mark)
        return;
    unsigned char before = atomic_fetch_or(&store->chunks[index].marks, mark);
    if ((mark & MARKS_OF_MEMORY) && !(before & MARKS_OF_MEMORY))
        store->chunks_given_memory++;
}

/* Faults a page in without changing it, even if the driver has written to it without memcpy. */
static void touch(volatile char *page)
{
    __atomic_fetch_or(page, 0, __ATOMIC_RELAXED);
}

bool stage_one_ahead(struct store *store)
{
    size_t index = store->next_to_stage;
    if (index >= store->staging_end ||
        !atomic_compare_exchange_weak(&store->next_to_stage, &index, index + 1))
        return false;
    if (!atomic_compare_exchange_strong(&store->chunks[index].marks, &(unsigned char){0},
                                        MARK_STAGING))
        return true;
    store->chunks_given_memory++;
    /* One touch is enough if the kernel answers it with a huge page. */
    char *start = chunk_start(store, index), *end = start + chunk_bytes(store, index);
    unsigned char is_resident = 0;
    touch(start);
    mincore(end - getpagesize(), 1, &is_resident);
    for (char *page = start; !(is_resident & 1) && page < end; page += SMALL_PAGE)
        touch(page);
    mark(store, index, MARK_STAGED);
    return true;
}

/* Keeps any thread from starting to stage the chunk, and waits for one that has started. Every
 * copying thread that met a chunk in mid-fault would zero a huge page of its own, in vain. */
void stop_staging_chunk(struct store *store, size_t index)
{
    mark(store, index, MARK_REACHED);
    for (unsigned spins = 0;
         (store->chunks[index].marks & (MARK_STAGING | MARK_STAGED)) == MARK_STAGING;)
        spin_or_sleep(&spins);
}

/* The longer data has been coming, the more is likely to follow, so the more is staged. */
void plan_staging(struct store *store, size_t last, size_t bytes, size_t most_chunks)
{
    bool has_data = store->chunks[last].marks & MARK_DATA;
    store->data_run = has_data ? store->data_run + (bytes >= CHUNK / 2) : 0;
    size_t wanted = store->data_run * AHEAD_PER_CHUNK_OF_DATA;
    size_t most = most_chunks < MOST_AHEAD ? most_chunks : MOST_AHEAD;
    size_t end = last + 1 + (wanted < most ? wanted : most);
    size_t next = store->next_to_stage;
    if (next <= last || next > last + 1 + MOST_AHEAD)
        store->next_to_stage = last + 1;
    store->staging_end = end < store->chunk_count ? end : store->chunk_count;
}

void copy_unless_zero(struct store *store, char *to, const char *from, size_t bytes, copier *copy)
{
    size_t run = 0; /* bytes of data just before `at`, which are copied in one go */
    for (size_t at = 0, length; at < bytes; at += length) {
        length = SMALL_PAGE - (uintptr_t)(to + at) % SMALL_PAGE;
        length = length < bytes - at ? length : bytes - at;
        size_t index = chunk_of(store, to + at);
        bool zero = is_zero(from + at, length);
        if (zero)
            mark(store, index, MARK_ZEROS);
        /* The driver sometimes goes back, so zeros may have to replace data. */
        if (zero && (!(store->chunks[index].marks & MARK_DATA) || is_zero(to + at, length))) {
            if (run)
                copy(to + at - run, from + at - run, run);
            release_lines(from + at, length);
            run = 0;
        } else {
            mark(store, index, MARK_DATA);
            run += length;
        }
    }
    if (run)
        copy(to + bytes - run, from + bytes - run, run);
}

/* Gives back a chunk's pages of zeros, and returns the bytes that it still holds. The pages
 * themselves decide, not the marks, so nothing is lost even if the driver bypassed memcpy. */
static size_t trim(const struct store *store, size_t index)
{
    char *start = chunk_start(store, index);
    size_t bytes = chunk_bytes(store, index), page = (size_t)getpagesize(), zeros = 0;
    bool page_is_zero[CHUNK / SMALL_PAGE + 1] = {false};
    for (size_t i = 0; i < bytes / page; i++)
        zeros += (page_is_zero[i] = is_zero(start + i * page, page)) * page;
    if (zeros < LEAST_WORTH_SPLITTING && zeros < bytes)
        return bytes;

    /* This splits the huge page at once. Otherwise its parts are freed only under pressure. */
    if (zeros < bytes)
        madvise(start, page, MADV_COLD);
    for (size_t i = 0, run = 0; i <= bytes / page; i++) {
        if (!page_is_zero[i] && run && madvise(start + (i - run) * page, run * page, MADV_DONTNEED))
            return bytes; /* the process has locked its memory */
        run = page_is_zero[i] ? run + 1 : 0;
    }
    return bytes - zeros;
}

static void trim_chunks(void *argument)
{
    struct trimming *trimming = argument;
    const struct store *store = trimming->store;
    size_t index, held = 0;
    while ((index = trimming->next++) < store->chunk_count) {
        const struct chunk *chunk = &store->chunks[index];
        if (!has_memory(chunk) || chunk->place == ON_DISK)
            continue;
        bool dense = (chunk->marks & (MARK_DATA | MARK_ZEROS)) == MARK_DATA;
        held += dense ? chunk_bytes(store, index) : trim(store, index);
    }
    trimming->held_bytes += held;
}

size_t release_zeros(struct store *store)
{
    struct trimming trimming = {.store = store};
    on_every_cpu(trim_chunks, &trimming);
    return trimming.held_bytes;
}
