/* Gives the image memory only where it holds data.
 *
 * Memory that was never written reads as zeros and costs nothing, so zeros are simply not copied.
 * Faulting a huge page in takes far longer than copying it, so while data keeps coming, the crew
 * stages the next chunks between its slices. What turns out to be zero is given back afterwards.
 */
#include "store.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define PAGE (4 * KIB)
#define MOST_AHEAD 64 /* chunks */
#define AHEAD_PER_CHUNK_OF_DATA 4
/* A huge page is split only if that saves more than this, which wastes at most 3%. */
#define LEAST_WORTH_SPLITTING (CHUNK / 32)
#ifndef MADV_COLD
#define MADV_COLD 20
#endif

struct store store;
static bool is_sparse, was_written, was_read;
static size_t staged_before; /* bytes that had memory before the copy began */
static size_t data_run; /* chunks that held data, without a break, up to the latest piece */

static struct {
    _Alignas(2 * CACHE_LINE) _Atomic size_t next, end;
} ahead;

static struct {
    _Atomic size_t next, held_bytes;
} trimming;

static void mark(size_t index, enum mark mark)
{
    if (!(store.chunks[index].marks & mark))
        store.chunks[index].marks |= mark;
}

bool store_open(char *base, size_t bytes, size_t populated, bool sparse)
{
    size_t count = (bytes + CHUNK - 1) / CHUNK;
    struct chunk *chunks = mmap(NULL, count * sizeof *chunks, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (chunks == MAP_FAILED)
        return false;
    store = (struct store){base, bytes, chunks, count};
    for (size_t index = 0; index * CHUNK < populated; index++)
        chunks[index].marks = MARK_STAGING | MARK_STAGED;
    is_sparse = sparse;
    staged_before = populated;
    was_written = true;
    was_read = false;
    data_run = ahead.next = ahead.end = 0;
    return true;
}

void store_close(void)
{
    disk_close();
    if (store.chunks)
        munmap(store.chunks, store.chunk_count * sizeof *store.chunks);
    store_forget();
    status->image_ram_bytes = 0;
}

void store_forget(void)
{
    disk_forget();
    store = (struct store){NULL, 0, NULL, 0};
    ahead.next = ahead.end = 0;
    was_written = was_read = false;
}

/* Faults a page in without changing it, even if the driver has written to it without memcpy. */
static void touch(volatile char *page)
{
    __atomic_fetch_or(page, 0, __ATOMIC_RELAXED);
}

bool stage_one_ahead(void)
{
    size_t index = ahead.next;
    if (index >= ahead.end || !atomic_compare_exchange_weak(&ahead.next, &index, index + 1))
        return false;
    if (!atomic_compare_exchange_strong(&store.chunks[index].marks, &(unsigned char){0},
                                        MARK_STAGING))
        return true;
    /* One touch is enough if the kernel answers it with a huge page. */
    char *start = chunk_start(index), *end = start + chunk_bytes(index);
    unsigned char is_resident = 0;
    touch(start);
    mincore(end - getpagesize(), 1, &is_resident);
    for (char *page = start; !(is_resident & 1) && page < end; page += PAGE)
        touch(page);
    mark(index, MARK_STAGED);
    return true;
}

/* Keeps any thread from starting to stage the chunk, and waits for one that has started. Every
 * copying thread that met a chunk in mid-fault would zero a huge page of its own, in vain. */
static void take_from_stagers(size_t index)
{
    mark(index, MARK_REACHED);
    for (unsigned spins = 0;
         (store.chunks[index].marks & (MARK_STAGING | MARK_STAGED)) == MARK_STAGING;)
        relax(&spins);
}

/* Like a disk's read-ahead: the longer data has been coming, the more is likely to follow. */
static void plan_ahead(size_t last, size_t bytes)
{
    data_run = store.chunks[last].marks & MARK_DATA ? data_run + (bytes >= CHUNK / 2) : 0;
    size_t wanted = data_run * AHEAD_PER_CHUNK_OF_DATA;
    size_t end = last + 1 + (wanted < MOST_AHEAD ? wanted : MOST_AHEAD), next = ahead.next;
    if (next <= last || next > last + 1 + MOST_AHEAD)
        ahead.next = last + 1;
    ahead.end = end < store.chunk_count ? end : store.chunk_count;
}

void copy_unless_zero(char *to, const char *from, size_t bytes, copier *copy)
{
    size_t run = 0; /* bytes of data just before `at`, which are copied in one go */
    for (size_t at = 0, length; at < bytes; at += length) {
        length = PAGE - (uintptr_t)(to + at) % PAGE;
        length = length < bytes - at ? length : bytes - at;
        size_t index = chunk_of(to + at);
        bool zero = is_zero(from + at, length);
        if (zero)
            mark(index, MARK_ZEROS);
        /* The driver sometimes goes back, so zeros may have to replace data. */
        if (zero && (!(store.chunks[index].marks & MARK_DATA) || is_zero(to + at, length))) {
            if (run)
                copy(to + at - run, from + at - run, run);
            release_lines(from + at, length);
            run = 0;
        } else {
            mark(index, MARK_DATA);
            run += length;
        }
    }
    if (run)
        copy(to + bytes - run, from + bytes - run, run);
}

void store_write(char *to, const char *from, size_t bytes)
{
    size_t first = chunk_of(to), last = chunk_of(to + bytes - 1);
    disk_before_write(to, bytes);
    was_written = true;
    for (size_t index = first; index <= last; index++)
        take_from_stagers(index);
    copy_piece(to, from, bytes, to < store.base + staged_before ? TO_HOST : TO_HOST_WHILE_STAGING,
               is_sparse);
    if (is_sparse)
        plan_ahead(last, bytes);
}

void store_read(char *to, const char *from, size_t bytes)
{
    /* Each empty chunk is then read as one huge page of zeros, which all processes share. */
    if (!was_read && is_sparse && enabled(OPTION_HUGE_ZERO_PAGE))
        madvise(store.base, store.bytes, MADV_HUGEPAGE);
    was_read = true;
    disk_before_read(from, bytes);
    copy_piece(to, from, bytes, TO_GPU, false);
}

/* Gives back a chunk's pages of zeros, and returns the bytes that it still holds. The pages
 * themselves decide, not the marks, so nothing is lost even if the driver bypassed memcpy. */
static size_t trim(size_t index)
{
    char *start = chunk_start(index);
    size_t bytes = chunk_bytes(index), page = (size_t)getpagesize(), zeros = 0;
    bool page_is_zero[CHUNK / PAGE + 1] = {false};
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

static void trim_chunks(void)
{
    size_t index, held = 0;
    while ((index = trimming.next++) < store.chunk_count) {
        const struct chunk *chunk = &store.chunks[index];
        if (!has_memory(chunk) || chunk->place == ON_DISK)
            continue;
        bool dense = (chunk->marks & (MARK_DATA | MARK_ZEROS)) == MARK_DATA;
        held += dense ? chunk_bytes(index) : trim(index);
    }
    trimming.held_bytes += held;
}

void store_settle(void)
{
    ahead.end = 0;
    disk_finish(was_written);
    /* Or the kernel would in time merge the pages that are left into huge ones, zeros and all. */
    if (is_sparse && (was_written || was_read))
        madvise(store.base, store.bytes, MADV_NOHUGEPAGE);
    if (was_written) {
        trimming.next = trimming.held_bytes = 0;
        if (is_sparse)
            on_every_cpu(trim_chunks);
        status->image_ram_bytes = is_sparse ? trimming.held_bytes : store.bytes;
    }
    was_written = was_read = false;
}

void store_spill(void)
{
    for (size_t index = 0; index < store.chunk_count; index++) {
        struct chunk *chunk = &store.chunks[index];
        if (chunk->place == IN_MEMORY)
            chunk->place = UNDECIDED;
    }
    is_sparse = was_written = store.chunks != NULL;
    store_settle();
}
