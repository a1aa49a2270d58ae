/* What happens to a CUDA call: it passes, is answered "done", or waits. Any thread runs this. */
#include "guard.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define CUDA_SUCCESS 0
#define PHASE_BITS 3
#define DRAIN_INTERVAL (MILLISECOND / 20)
#define DRAIN_LOOKS_BEFORE_ASKING_WHY 200

/* HOLD and PAUSE both wait, but only held work makes a process show as waiting. */
enum verdict { PASS, ANSWER, PAUSE, HOLD };

static const enum verdict verdicts[][CALL_WORK + 1] = {
    [PHASE_OPEN] = {[CALL_LOOKUP] = PASS, [CALL_QUERY] = PASS, [CALL_WORK] = PASS},
    [PHASE_LOCKING] = {[CALL_LOOKUP] = PAUSE, [CALL_QUERY] = PAUSE, [CALL_WORK] = HOLD},
    [PHASE_STILL] = {[CALL_LOOKUP] = PASS, [CALL_QUERY] = ANSWER, [CALL_WORK] = HOLD},
    [PHASE_MOVING] = {[CALL_LOOKUP] = PAUSE, [CALL_QUERY] = ANSWER, [CALL_WORK] = HOLD},
};

/* The phase, and above it a count of changes, so that a sleeper on this futex misses none. */
static _Atomic uint32_t gate;

/* One for each thread that makes CUDA calls. It is used again after its thread has ended. */
struct caller {
    _Atomic enum call_kind inside;
    _Atomic pid_t thread;
    struct caller *next;
    char apart[2 * CACHE_LINE]; /* so that two busy threads never share a cache line */
};

static struct caller *_Atomic callers;
static pthread_key_t own_caller;

static enum phase phase_of(uint32_t value)
{
    return value & ((1 << PHASE_BITS) - 1);
}

static void retire(void *record)
{
    struct caller *caller = record;
    caller->inside = CALL_NONE;
    caller->thread = 0;
}

bool gate_start(void)
{
    /* A forked child starts again: of its parent's threads, none is left to leave a call. */
    static bool has_key;
    for (struct caller *each = callers; each; each = each->next)
        each->inside = CALL_NONE;
    gate = PHASE_OPEN;
    return has_key = has_key || pthread_key_create(&own_caller, retire) == 0;
}

void gate_set(enum phase phase)
{
    uint32_t before = gate;
    if (phase == phase_of(before))
        return;
    if (phase == PHASE_OPEN || phase_of(before) == PHASE_OPEN)
        status->waiting_since = 0;
    gate = ((before >> PHASE_BITS) + 1) << PHASE_BITS | phase;
    status->gate = phase;
    syscall(SYS_futex, &gate, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

bool gate_drain(uint64_t deadline)
{
    for (struct caller *each = callers; each; each = each->next) {
        for (unsigned looks = 1; each->inside != CALL_NONE; looks++) {
            /* CRIU stops every other thread where it stands, until the process is back. */
            if (looks % DRAIN_LOOKS_BEFORE_ASKING_WHY == 0 && is_held_by_tracer(each->thread))
                break;
            if (now() > deadline)
                return false;
            pause_for(DRAIN_INTERVAL);
        }
    }
    return true;
}

#if defined(__x86_64__)

#define STUB_COUNT 4096 /* each entry point needs one, and another for each profiler */
#define STUB_BYTES 32
#define TEXT(number) #number
#define AS_TEXT(macro) TEXT(macro)

/* A stub's route never changes, because a profiler may have kept the stub's address. */
static struct {
    void *target;
    enum call_kind kind;
} routes[STUB_COUNT];
static size_t route_count;

/* Each stub puts its own number in the last register for floating-point arguments. */
__asm__(".pushsection .text\n"
        ".balign " AS_TEXT(STUB_BYTES) "\n"
        ".hidden gate_stubs\n"
        ".globl gate_stubs\n"
        "gate_stubs:\n"
        ".cfi_startproc\n"
        ".set number, 0\n"
        ".rept " AS_TEXT(STUB_COUNT) "\n"
        "    .byte 0xf3, 0x0f, 0x1e, 0xfa\n" /* endbr64, spelt out for old assemblers */
        "    mov $number, %eax\n"
        "    pxor %xmm7, %xmm7\n"
        "    cvtsi2sd %eax, %xmm7\n"
        "    jmp gate_call\n"
        "    .balign " AS_TEXT(STUB_BYTES) "\n"
        "    .set number, number + 1\n"
        ".endr\n"
        ".cfi_endproc\n"
        ".popsection");
extern __attribute__((visibility("hidden"))) char gate_stubs[];

void *gate_stub(void *target, enum call_kind kind)
{
    size_t index = 0;
    while (index < route_count && (routes[index].target != target || routes[index].kind != kind))
        index++;
    if (index == STUB_COUNT)
        return NULL;
    if (index == route_count) {
        routes[index].target = target;
        routes[index].kind = kind;
        route_count++;
    }
    return gate_stubs + index * STUB_BYTES;
}

void *gate_target(const void *function)
{
    size_t index = ((uintptr_t)function - (uintptr_t)gate_stubs) / STUB_BYTES;
    return index < route_count ? routes[index].target : NULL;
}

static struct caller *enrol(void)
{
    int error = errno;
    pid_t thread = (pid_t)syscall(SYS_gettid);
    struct caller *caller = callers;
    while (caller && !atomic_compare_exchange_strong(&caller->thread, &(pid_t){0}, thread))
        caller = caller->next;
    if (!caller) {
        while (!(caller = calloc(1, sizeof *caller)))
            pause_for(MILLISECOND);
        caller->thread = thread;
        caller->next = callers;
        while (!atomic_compare_exchange_weak(&callers, &caller->next, caller))
            continue;
    }
    pthread_setspecific(own_caller, caller);
    errno = error;
    return caller;
}

/* The coarse clock costs a few nanoseconds, and moves only every few milliseconds. */
static void note_work(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    uint64_t at = (uint64_t)time.tv_sec * 1000 * MILLISECOND + (uint64_t)time.tv_nsec;
    if (at != atomic_load_explicit(&status->last_work_at, memory_order_relaxed) &&
        !in_forked_child())
        status->last_work_at = at;
}

/* Returns PASS, with the caller marked as inside the driver, or ANSWER. */
static enum verdict await_turn(struct caller *caller, enum call_kind kind)
{
    for (;;) {
        /* The mark comes before the look, so whoever closes the gate sees one or is seen. */
        caller->inside = kind;
        uint32_t seen = gate;
        enum verdict verdict = verdicts[phase_of(seen)][kind];
        if (verdict == PASS)
            return PASS;
        caller->inside = CALL_NONE;
        /* Only the service thread opens the gate, so it must not wait, nor a child without one. */
        if (in_forked_child() || on_service_thread())
            return PASS;
        if (verdict == ANSWER)
            return ANSWER;
        int error = errno;
        /* ckpttui sleeps on the low half of this word, which is therefore never 0. */
        if (verdict == HOLD &&
            atomic_compare_exchange_strong(&status->waiting_since, &(uint64_t){0}, now() | 1))
            syscall(SYS_futex, &status->waiting_since, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
        syscall(SYS_futex, &gate, FUTEX_WAIT_PRIVATE, seen, NULL, NULL, 0);
        errno = error;
    }
}

/* Passed by value, this lies exactly where a caller puts its arguments after the sixth. The
 * longest entry point known has nine of those. */
struct stack_arguments {
    uint64_t words[16];
};

#define PARAMETERS                                                                          \
    uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f, double x0,      \
        double x1, double x2, double x3, double x4, double x5, double x6, double stub_number, \
        const struct stack_arguments rest
typedef int entry_point(PARAMETERS);

/* Passes on whatever arguments any entry point could have, without knowing which it has. */
__attribute__((used)) int gate_call(PARAMETERS)
{
    entry_point *target = (entry_point *)routes[(int)stub_number].target;
    enum call_kind kind = routes[(int)stub_number].kind;
    struct caller *caller = pthread_getspecific(own_caller);
    if (!caller)
        caller = enrol();

    /* A call from within a call, as a profiler makes, must pass, or the outer one never ends. */
    enum call_kind outer = atomic_load_explicit(&caller->inside, memory_order_relaxed);
    if (outer == CALL_NONE && await_turn(caller, kind) == ANSWER)
        return CUDA_SUCCESS;
    int result = target(a, b, c, d, e, f, x0, x1, x2, x3, x4, x5, x6, 0, rest);
    if (kind == CALL_WORK)
        note_work();
    atomic_store_explicit(&caller->inside, outer, memory_order_release);
    return result;
}

#else

/* entries.c recognises x86-64 code only, so elsewhere nothing asks for a stub. */
void *gate_stub(void *target, enum call_kind kind)
{
    (void)target, (void)kind, (void)verdicts;
    return NULL;
}

void *gate_target(const void *function)
{
    (void)function;
    return NULL;
}

#endif
