/* Splits each of the driver's 2 MiB pieces among several threads.
 *
 * A piece lasts some 40 microseconds, too short for sleeping and waking, so the threads spin from
 * the first piece to the end of the step. Each thread has its own part, whose lines it may have
 * fetched ahead, and claims it a slice at a time. Then it takes the slices that others have left:
 * cores differ in speed, above all in a virtual machine, and the slowest must not set the pace.
 */
#include "image.h"

#include <string.h>

#define FEW_THREADS 3
#define MAX_COPY_THREADS 14
#define THREADS_FOR_DISK 6 /* enough for the zeros; the other cores read the file */
#define SLICES_PER_PART 16
#define SLICE_ALIGNMENT KIB

struct part {
    _Alignas(2 * CACHE_LINE) word claimed; /* slices, counted over all pieces so far */
    pthread_t thread;
    bool has_thread;
};

static struct part parts[MAX_COPY_THREADS];
static size_t part_count; /* 0 while no copy is under way */

static struct {
    _Alignas(2 * CACHE_LINE) word number;
    _Atomic bool stopping;
    char *to;
    const char *from;
    size_t bytes;
    size_t slice_bytes;
    enum direction direction;
    struct store *_Atomic sparse; /* idle threads stage its next chunks */
    _Alignas(2 * CACHE_LINE) word slices_left;
} piece;

/* Every slice of a piece is claimed before the next piece comes, so a late thread gets none. */
static bool claim_slice(size_t part, uint64_t number, size_t *slice)
{
    uint64_t claimed = parts[part].claimed;
    while (claimed < number * SLICES_PER_PART) {
        if (atomic_compare_exchange_weak(&parts[part].claimed, &claimed, claimed + 1)) {
            *slice = part * SLICES_PER_PART + claimed % SLICES_PER_PART;
            return true;
        }
    }
    return false;
}

static void copy_plainly(char *to, const char *from, size_t bytes)
{
    memmove(to, from, bytes);
}

static void copy_in_parallel(char *to, const char *from, size_t bytes)
{
    /* A few threads are themselves the bottleneck, so managing the caches would only slow them. */
    if (part_count < FEW_THREADS)
        memmove(to, from, bytes);
    else
        stream_copy(to, from, bytes, piece.direction);
}

static void copy_with(copier *copy, char *to, const char *from, size_t bytes, struct store *sparse)
{
    if (sparse)
        copy_unless_zero(sparse, to, from, bytes, copy);
    else
        copy(to, from, bytes);
}

static void copy_slice(size_t slice)
{
    size_t start = slice * piece.slice_bytes;
    if (start >= piece.bytes)
        return;
    size_t left = piece.bytes - start, bytes = left < piece.slice_bytes ? left : piece.slice_bytes;
    copy_with(copy_in_parallel, piece.to + start, piece.from + start, bytes, piece.sparse);
}

/* The image is read in order, so the wait for the link can go to fetching the next part.
 * A prefetch cannot fault, even past the image's end. */
static void fetch_until_next_piece(uintptr_t address, size_t bytes, uint64_t number)
{
    for (size_t offset = 0; offset < bytes && piece.number == number; offset += CACHE_LINE)
        __builtin_prefetch((const void *)(address + offset), 0, 2);
}

static void copy_free_slices(size_t own, uint64_t number, bool read_ahead)
{
    size_t copied = 0, slice;
    for (size_t i = 0; i < part_count; i++)
        for (; claim_slice((own + i) % part_count, number, &slice); copied++)
            copy_slice(slice);
    if (!copied)
        return;

    /* The piece cannot change until these slices are reported. */
    read_ahead = read_ahead && piece.direction == TO_GPU && part_count >= FEW_THREADS;
    size_t part_bytes = piece.slice_bytes * SLICES_PER_PART;
    uintptr_t next = (uintptr_t)piece.from + piece.bytes + own * part_bytes;
    piece.slices_left -= copied;

    if (read_ahead)
        fetch_until_next_piece(next, part_bytes, number);
}

static void *run_copier(void *argument)
{
    become_helper_thread();
    size_t index = (size_t)((struct part *)argument - parts);
    uint64_t seen = 0;
    for (unsigned spins = 0; !piece.stopping;) {
        /* Each piece frees one more chunk to stage, so just enough threads leave the copy. */
        struct store *sparse = piece.sparse;
        if (sparse && stage_one_ahead(sparse))
            spins = 0;
        uint64_t number = piece.number;
        if (number == seen) {
            spin_or_sleep(&spins);
            continue;
        }
        copy_free_slices(index, number, true);
        seen = number;
        spins = 0;
    }
    return NULL;
}

/* Spinning threads need cores to themselves, and ckpttui and the application need some too. */
static size_t thread_count(void)
{
    size_t cpus = usable_cpus();
    size_t wanted = cpus - (cpus >= 8 ? 2 : cpus >= 4);
    size_t most = disk_is_open() && !status->store.ram_budget ? THREADS_FOR_DISK : MAX_COPY_THREADS;
    return wanted < most ? wanted : most;
}

static void start_copy_threads(void)
{
    part_count = thread_count();
    choose_kernels(part_count);
    piece.number = 0;
    piece.sparse = NULL;
    piece.stopping = false;
    for (size_t i = 0; i < part_count; i++) {
        parts[i].claimed = 0;
        parts[i].has_thread = i > 0 && start_thread(&parts[i].thread, run_copier, &parts[i]);
        status->busy_threads += parts[i].has_thread;
    }
}

void copy_piece(char *to, const char *from, size_t bytes, enum direction direction,
                struct store *sparse)
{
    if (bytes < SMALLEST_PIECE || !enabled(OPTION_PARALLEL_COPY)) {
        copy_with(copy_plainly, to, from, bytes, sparse);
        return;
    }
    if (!part_count)
        start_copy_threads();
    piece.to = to;
    piece.from = from;
    piece.bytes = bytes;
    piece.direction = direction;
    atomic_store_explicit(&piece.sparse, sparse, memory_order_release);
    size_t slices = part_count * SLICES_PER_PART;
    piece.slice_bytes = (bytes / slices + SLICE_ALIGNMENT) & ~(SLICE_ALIGNMENT - 1);
    piece.slices_left = slices;

    copy_free_slices(0, ++piece.number, false);
    for (unsigned spins = 0; piece.slices_left;)
        spin_or_sleep(&spins);
}

void copy_finish(void)
{
    piece.stopping = true;
    for (size_t i = 0; i < part_count; i++) {
        if (parts[i].has_thread) {
            pthread_join(parts[i].thread, NULL);
            status->busy_threads--;
        }
    }
    part_count = 0;
}

void copy_reset_in_child(void)
{
    part_count = 0;
}
