/* One thread's copy, with the widest streaming stores that this processor has.
 *
 * Streaming stores keep the data out of the caches, where the GPU's DMA would have to chase it.
 * On the way to the host the source is flushed for the same reason: it is written next by DMA.
 */
#include "boost.h"

#include <string.h>

#if defined(__x86_64__) && !defined(BOOST_PORTABLE)

#include <cpuid.h>
#include <immintrin.h>

/* Each copies whole cache lines to an aligned destination. */

__attribute__((target("avx512f"))) static void lines_avx512(char *to, const char *from, size_t n)
{
    for (size_t at = 0; at < n; at += sizeof(__m512i))
        _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at));
}

__attribute__((target("avx"))) static void lines_avx(char *to, const char *from, size_t n)
{
    for (size_t at = 0; at < n; at += sizeof(__m256i))
        _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
}

static void lines_sse2(char *to, const char *from, size_t n)
{
    for (size_t at = 0; at < n; at += sizeof(__m128i))
        _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
}

__attribute__((target("clflushopt,cldemote"))) static void flush(const char *from, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += CACHE_LINE)
        _mm_clflushopt((void *)(from + at));
}

#define LOOP(BODY) for (size_t at = 0; at < n; at += 64) { BODY; } break
#define NT _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at))
#define ST _mm512_store_si512((void *)(to + at), _mm512_loadu_si512(from + at))
#define PF(H) if (at + d < n) _mm_prefetch(from + at + d, H)
__attribute__((target("avx512f,clflushopt,cldemote,clwb"))) static void experiment(char *to, const char *from, size_t n, uint64_t mode)
{
    size_t d = status->tune[3];
    switch (mode) {
    case 1: LOOP(PF(_MM_HINT_NTA); NT);
    case 2: LOOP(NT; _cldemote((void *)(from + at)));
    case 3: LOOP(NT; _mm_clflushopt((void *)(from + at)));
    case 4: LOOP(PF(_MM_HINT_T1); NT; _cldemote((void *)(from + at)));
    case 5: LOOP(PF(_MM_HINT_T1); NT; _mm_clflushopt((void *)(from + at)));
    case 6: LOOP(PF(_MM_HINT_NTA); NT; _mm_clflushopt((void *)(from + at)));
    case 7: for (size_t at = 0; at < n; at += 64) { PF(_MM_HINT_T1); NT; } flush(from, n); break;
    case 8: LOOP(ST; _cldemote((void *)(to + at)));
    case 9: for (size_t at = 0; at < n; at += 64) { ST; } LOOP(_cldemote((void *)(to + at)));
    case 10: LOOP(PF(_MM_HINT_NTA); NT; _cldemote((void *)(from + at)));
    }
}

static void (*copy_lines)(char *, const char *, size_t) = lines_sse2;
static bool can_flush;

void choose_kernel(void)
{
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f"))
        copy_lines = lines_avx512;
    else if (__builtin_cpu_supports("avx"))
        copy_lines = lines_avx;
    unsigned a, b, c, d;
    can_flush = __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_CLFLUSHOPT;
}

void stream_copy(char *to, const char *from, size_t bytes, enum direction direction)
{
    size_t head = -(uintptr_t)to % CACHE_LINE;
    if (head > bytes)
        head = bytes;
    size_t body = (bytes - head) / CACHE_LINE * CACHE_LINE;

    memmove(to, from, head);
    if (status->tune[direction == TO_HOST ? 2 : 5])
        experiment(to + head, from + head, body, status->tune[direction == TO_HOST ? 2 : 5]);
    else {
        copy_lines(to + head, from + head, body);
        if (direction == TO_HOST && can_flush)
            flush(from + head, body);
    }
    memmove(to + head + body, from + head + body, bytes - head - body);
    _mm_sfence();
}

#else

void choose_kernel(void) {}

void stream_copy(char *to, const char *from, size_t bytes, enum direction direction)
{
    (void)direction;
    memmove(to, from, bytes);
}

#endif
