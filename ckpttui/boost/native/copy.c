/* Splits each of the driver's 2 MiB pieces among a crew of threads.
 *
 * A piece lasts some 40 microseconds, too short for sleeping and waking, so the crew spins from
 * the first piece to the end of the step. Each part has its own thread, but whoever claims it
 * first copies it: a thread that is not running holds nobody up.
 */
#include "boost.h"

#include <string.h>

#define SPINS_BEFORE_SLEEP 20000
#define SLEEP_BETWEEN_LOOKS 50000 /* ns */
#define SMALL_CREW 3
#define MAX_CREW 14
#define PART_ALIGNMENT (4 * KIB)

struct part {
    _Alignas(2 * CACHE_LINE) word claimed; /* the last piece for which somebody took this part */
    word copied;
    pthread_t thread;
    bool has_thread;
};

static struct part parts[MAX_CREW];
static size_t part_count; /* 0 while there is no crew */

static struct {
    _Alignas(2 * CACHE_LINE) word number;
    _Atomic bool dismissed;
    char *to;
    const char *from;
    size_t bytes;
    enum direction direction;
} piece;

static void relax(unsigned *spins)
{
    if (++*spins > SPINS_BEFORE_SLEEP)
        pause_for(SLEEP_BETWEEN_LOOKS);
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

static void copy_part_if_free(size_t index, uint64_t number, bool read_ahead)
{
    struct part *part = &parts[index];
    uint64_t previous = number - 1;
    if (part->claimed != previous ||
        !atomic_compare_exchange_strong(&part->claimed, &previous, number))
        return;

    /* The piece cannot change until this part is reported as copied. */
    size_t share = (piece.bytes / part_count + PART_ALIGNMENT) & ~(PART_ALIGNMENT - 1);
    size_t start = index * share < piece.bytes ? index * share : piece.bytes;
    size_t bytes = piece.bytes - start < share ? piece.bytes - start : share;
    uintptr_t next = piece.direction == TO_GPU ? (uintptr_t)piece.from + piece.bytes + start : 0;
    /* A small crew is itself the bottleneck, so tending the caches would only slow it. */
    if (part_count < SMALL_CREW)
        memmove(piece.to + start, piece.from + start, bytes);
    else
        stream_copy(piece.to + start, piece.from + start, bytes, piece.direction);
    part->copied = number;

    /* The image is read in order, so the wait for the link can go to fetching the next part.
     * A prefetch cannot fault, even past the image's end. */
    if (read_ahead && next && part_count >= SMALL_CREW)
        for (size_t offset = 0; offset < bytes; offset += CACHE_LINE)
            __builtin_prefetch((const void *)(next + offset), 0, 2);
}

static void *run_copier(void *argument)
{
    name_helper_thread();
    size_t index = (size_t)((struct part *)argument - parts);
    uint64_t seen = 0;
    for (unsigned spins = 0; !piece.dismissed;) {
        uint64_t number = piece.number;
        if (number == seen) {
            relax(&spins);
            continue;
        }
        copy_part_if_free(index, number, true);
        seen = number;
        spins = 0;
    }
    return NULL;
}

/* Spinning threads need cores to themselves, and ckpttui and the application need some too. */
static size_t crew_size(void)
{
    size_t cpus = usable_cpus();
    size_t crew = cpus - (cpus >= 8 ? 2 : cpus >= 4);
    return crew < MAX_CREW ? crew : MAX_CREW;
}

static void assemble_crew(void)
{
    part_count = crew_size();
    piece.number = 0;
    piece.dismissed = false;
    for (size_t i = 0; i < part_count; i++) {
        parts[i].claimed = parts[i].copied = 0;
        parts[i].has_thread = i > 0 && start_thread(&parts[i].thread, run_copier, &parts[i]);
        status->busy_threads += parts[i].has_thread;
    }
}

void copy_piece(char *to, const char *from, size_t bytes, enum direction direction)
{
    if (!part_count)
        assemble_crew();
    piece.to = to;
    piece.from = from;
    piece.bytes = bytes;
    piece.direction = direction;
    uint64_t number = ++piece.number;

    for (size_t i = 0; i < part_count; i++)
        copy_part_if_free(i, number, false);
    for (size_t i = 0; i < part_count; i++)
        for (unsigned spins = 0; parts[i].copied != number;)
            relax(&spins);
}

void copy_finish(void)
{
    piece.dismissed = true;
    for (size_t i = 0; i < part_count; i++) {
        if (parts[i].has_thread) {
            pthread_join(parts[i].thread, NULL);
            status->busy_threads--;
        }
    }
    part_count = 0;
}

void copy_forget(void)
{
    part_count = 0;
}
