/* Copies on one thread, with the best instructions that this processor has.
 *
 * What slows the link is the GPU's DMA having to chase the pinned buffer's lines through the
 * cores' private caches. So no line of it stays there: it is demoted to the shared cache where
 * the processor can do that, and otherwise flushed, or never cached in the first place.
 */
#include "image.h"

#include <string.h>

/* The first byte nearly always shows that a block holds data, so that is tested first. */
bool is_zero(const char *bytes, size_t count)
{
    static const char zeros[4 * KIB];
    for (size_t at = 0; at < count; at += sizeof zeros) {
        size_t length = count - at < sizeof zeros ? count - at : sizeof zeros;
        if (bytes[at] || memcmp(bytes + at, zeros, length) != 0)
            return false;
    }
    return true;
}

#if defined(__x86_64__) && !defined(BOOST_PORTABLE)

#include <cpuid.h>
#include <immintrin.h>

#define CPUID_CLDEMOTE (1u << 25) /* leaf 7, ecx */
/* Demoted lines reach the GPU sooner than streamed ones, but fewer threads cannot keep up. */
#define THREADS_TO_DEMOTE_TARGET 12
#define FETCH_AHEAD (2 * KIB)

/* Each copies whole cache lines to an aligned destination. */
typedef void kernel(char *to, const char *from, size_t bytes);

/* Spelt out for compilers older than the instruction. */
static inline void demote(const char *line)
{
    __asm__ volatile(".byte 0x0f, 0x1c, 0x07" : : "D"(line) : "memory");
}

/* The processor's own prefetching stops at the end of every small page, so this fetches ahead. */
__attribute__((target("avx512f"))) static void demote_source(char *to, const char *from, size_t n)
{
    for (size_t at = 0; at < n; at += CACHE_LINE) {
        _mm_prefetch(from + at + FETCH_AHEAD, _MM_HINT_T1);
        _mm512_stream_si512((void *)(to + at), _mm512_loadu_si512(from + at));
        demote(from + at);
    }
}

__attribute__((target("avx512f"))) static void demote_target(char *to, const char *from, size_t n)
{
    for (size_t at = 0; at < n; at += CACHE_LINE) {
        _mm512_store_si512((void *)(to + at), _mm512_loadu_si512(from + at));
        demote(to + at);
    }
}

__attribute__((target("avx"))) static void stream_avx(char *to, const char *from, size_t n)
{
    for (size_t at = 0; at < n; at += sizeof(__m256i))
        _mm256_stream_si256((void *)(to + at), _mm256_loadu_si256((const void *)(from + at)));
}

static void stream_sse2(char *to, const char *from, size_t n)
{
    for (size_t at = 0; at < n; at += sizeof(__m128i))
        _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
}

__attribute__((target("clflushopt"))) static void flush_lines(const char *start, size_t n)
{
    for (size_t at = 0; at < n; at += CACHE_LINE)
        _mm_clflushopt((void *)(start + at));
}

static void stream_and_flush(char *to, const char *from, size_t n)
{
    stream_avx(to, from, n);
    flush_lines(from, n);
}

static kernel *kernels[] = {stream_sse2, stream_sse2, stream_sse2};

void choose_kernels(size_t threads)
{
    unsigned a = 0, b = 0, c = 0, d = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx"))
        kernels[TO_HOST_WHILE_STAGING] = stream_avx;
    if (__builtin_cpu_supports("avx512f") && c & CPUID_CLDEMOTE) {
        kernels[TO_HOST] = kernels[TO_HOST_WHILE_STAGING] = demote_source;
        kernels[TO_GPU] = threads < THREADS_TO_DEMOTE_TARGET ? stream_avx : demote_target;
    } else if (__builtin_cpu_supports("avx")) {
        kernels[TO_HOST] = b & bit_CLFLUSHOPT ? stream_and_flush : stream_avx;
        kernels[TO_GPU] = stream_avx;
    }
}

void release_lines(const char *start, size_t bytes)
{
    if (kernels[TO_HOST] == stream_and_flush)
        flush_lines(start, bytes);
    for (size_t at = 0; kernels[TO_HOST] == demote_source && at < bytes; at += CACHE_LINE)
        demote(start + at);
}

void stream_copy(char *to, const char *from, size_t bytes, enum direction direction)
{
    size_t head = -(uintptr_t)to % CACHE_LINE;
    if (head > bytes)
        head = bytes;
    size_t body = (bytes - head) / CACHE_LINE * CACHE_LINE;

    memmove(to, from, head);
    kernels[direction](to + head, from + head, body);
    memmove(to + head + body, from + head + body, bytes - head - body);
    _mm_sfence();
}

#else

void choose_kernels(size_t threads) { (void)threads; }

void release_lines(const char *start, size_t bytes) { (void)start, (void)bytes; }

void stream_copy(char *to, const char *from, size_t bytes, enum direction direction)
{
    (void)direction;
    memmove(to, from, bytes);
}

#endif
