/* Decides whether a CUDA call passes, is answered "done", or waits. Any thread runs this. */
#include "guard.h"
#include "signals.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define PHASE_BITS 3
#define DRAIN_INTERVAL (MILLISECOND / 20)
#define POLLS_PER_TRACER_CHECK 200
#define NOTICE_INTERVAL (250 * MILLISECOND)

/* HOLD and PAUSE both wait, but only held work makes a process show as waiting. */
enum verdict { PASS, ANSWER, PAUSE, HOLD, FAIL };

static const enum verdict verdicts[][CALL_WORK + 1] = {
    [PHASE_OPEN] = {[CALL_LOOKUP] = PASS, [CALL_QUERY] = PASS, [CALL_WORK] = PASS},
    [PHASE_LOCKING] = {[CALL_LOOKUP] = PAUSE, [CALL_QUERY] = PAUSE, [CALL_WORK] = HOLD},
    [PHASE_PAUSED] = {[CALL_LOOKUP] = PASS, [CALL_QUERY] = ANSWER, [CALL_WORK] = HOLD},
    [PHASE_COPYING] = {[CALL_LOOKUP] = PAUSE, [CALL_QUERY] = ANSWER, [CALL_WORK] = HOLD},
    [PHASE_PARKED] = {[CALL_LOOKUP] = PASS, [CALL_QUERY] = ANSWER, [CALL_WORK] = HOLD},
};

/* The low bits hold the phase. The rest count its changes, so a thread that waits misses none. */
static _Atomic uint32_t gate;

/* Each thread that makes CUDA calls has one. It is used again after its thread has ended. */
struct caller {
    _Atomic enum call_kind inside;
    _Atomic bool is_waiting;
    _Atomic pid_t thread;
    struct caller *next;
    char padding[2 * CACHE_LINE]; /* so that two busy threads never share a cache line */
};

static struct caller *_Atomic callers;
static pthread_key_t own_caller;
static _Atomic uint64_t names_published;

static enum phase phase_of(uint32_t value)
{
    return value & ((1 << PHASE_BITS) - 1);
}

static void unregister_caller(void *record)
{
    struct caller *caller = record;
    caller->inside = CALL_NONE;
    caller->is_waiting = false; /* it may have been cancelled in a wait */
    caller->thread = 0;
}

bool gate_start(void)
{
    static bool has_key;
    return has_key = has_key || pthread_key_create(&own_caller, unregister_caller) == 0;
}

/* The threads that were inside a call do not exist in the child, so they would never leave it. */
void gate_reset_in_child(void)
{
    for (struct caller *each = callers; each; each = each->next) {
        each->inside = CALL_NONE;
        each->is_waiting = false;
    }
    gate = PHASE_OPEN;
    names_published = 0;
}

void gate_set(enum phase phase)
{
    uint32_t before = gate;
    if (phase == phase_of(before))
        return;
    if (phase == PHASE_OPEN || phase_of(before) == PHASE_OPEN) {
        status->guard.waiting_since = status->interrupt.given_up_at = 0;
        watch_signals(phase != PHASE_OPEN);
    }
    gate = ((before >> PHASE_BITS) + 1) << PHASE_BITS | phase;
    status->guard.gate = phase;
    syscall(SYS_futex, &gate, FUTEX_WAKE_PRIVATE, INT_MAX, NULL, NULL, 0);
}

bool gate_drain(uint64_t deadline)
{
    for (struct caller *each = callers; each; each = each->next) {
        for (unsigned polls = 1; each->inside != CALL_NONE; polls++) {
            /* CRIU stops every other thread where it stands, until the process is back. */
            if (polls % POLLS_PER_TRACER_CHECK == 0 && thread_state(each->thread) == 't')
                break;
            if (now() > deadline)
                return false;
            pause_for(DRAIN_INTERVAL);
        }
    }
    return true;
}

bool gate_holds(pid_t thread)
{
    for (struct caller *each = callers; each; each = each->next)
        if (each->thread == thread)
            return each->is_waiting;
    return false;
}

static struct caller *register_caller(void)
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

static struct caller *this_caller(void)
{
    struct caller *caller = pthread_getspecific(own_caller);
    return caller ? caller : register_caller();
}

/* A name is copied to the page only once, so that a reader never sees half of one. */
static void publish_name(struct entry *entry)
{
    uint64_t index = atomic_load_explicit(&entry->name_index, memory_order_acquire);
    if (!index) {
        if ((index = ++names_published) < CALL_NAMES)
            memmove(status->call_names[index], entry->name, strnlen(entry->name, CALL_NAME_BYTES));
        entry->name_index = index;
    }
    if (index != atomic_load_explicit(&status->last_work_call, memory_order_relaxed))
        atomic_store_explicit(&status->last_work_call, index, memory_order_release);
}

/* The coarse clock costs a few nanoseconds, and moves only every few milliseconds. */
static void note_work(struct entry *entry)
{
    publish_name(entry);
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    uint64_t at = (uint64_t)time.tv_sec * 1000 * MILLISECOND + (uint64_t)time.tv_nsec;
    if (at != atomic_load_explicit(&status->guard.last_work_at, memory_order_relaxed) &&
        is_adopted_process())
        status->guard.last_work_at = at;
}

/* A process that is ending does not need the GPU to give it back. A call that gives something back
 * never fails, since it may be a destructor's. */
static enum verdict after_signal(const struct entry *entry, uint64_t held_since)
{
    if (only_releases(entry->name))
        return is_ending() ? ANSWER : HOLD;
    return is_given_up(held_since) ? FAIL : HOLD;
}

/* Returns PASS, with the caller marked as inside the driver, or ANSWER. With `heeds_signals`, work
 * may get ANSWER too, or FAIL. */
static enum verdict wait_at_gate(struct caller *caller, enum call_kind kind, struct entry *entry,
                                 bool heeds_signals)
{
    for (uint64_t held_since = 0;;) {
        /* Set `inside` before reading the gate. A thread that closes the gate then either sees
         * this call, or this call sees the closed gate. */
        caller->inside = kind;
        uint32_t seen = gate;
        enum verdict verdict = verdicts[phase_of(seen)][kind];
        if (verdict == PASS)
            return PASS;
        caller->inside = CALL_NONE;
        /* Only the service thread opens the gate. So that thread must not wait, and neither must
         * a forked child, which has no service thread. */
        if (!is_adopted_process() || on_service_thread())
            return PASS;
        word *since = &status->guard.waiting_since;
        if (verdict == HOLD && heeds_signals)
            verdict = after_signal(entry, held_since ? held_since : now());
        if (verdict == ANSWER || verdict == FAIL) {
            if (held_since)
                *since = 0; /* any other thread that is held sets it again */
            return verdict;
        }
        int error = errno;
        if (verdict == HOLD) {
            held_since = held_since ? held_since : now();
            watch_signals(true);
        }
        if (verdict == HOLD && atomic_compare_exchange_strong(since, &(uint64_t){0}, held_since)) {
            publish_name(entry);
            discard_notice();
            ring_bell();
        }
        caller->is_waiting = true;
        syscall(SYS_futex, &gate, FUTEX_WAIT_PRIVATE, seen,
                &(struct timespec){.tv_nsec = NOTICE_INTERVAL}, NULL, 0);
        caller->is_waiting = false;
        if (verdict == HOLD && gate == seen)
            print_any_notice();
        errno = error;
    }
}

void gate_enter(const struct call *call)
{
    wait_at_gate(this_caller(), CALL_WORK, call->entry, false);
}

bool gate_enter_to_read(void)
{
    struct caller *caller = this_caller();
    caller->inside = CALL_WORK;
    enum phase phase = phase_of(gate);
    if (phase == PHASE_OPEN || phase == PHASE_PARKED)
        return true;
    caller->inside = CALL_NONE;
    return false;
}

int make_call(const struct call *call)
{
    const uint64_t *with = call->arguments;
    return ((int (*)(uint64_t, uint64_t, uint64_t, uint64_t, uint64_t, uint64_t))call->target)(
        with[0], with[1], with[2], with[3], with[4], with[5]);
}

void gate_leave(void)
{
    atomic_store_explicit(&this_caller()->inside, CALL_NONE, memory_order_release);
}

void gate_leave_after_work(const struct call *call)
{
    note_work(call->entry);
    gate_leave();
}

void gate_pause(uint64_t nanoseconds)
{
    struct caller *caller = this_caller();
    caller->is_waiting = true;
    pause_for(nanoseconds);
    caller->is_waiting = false;
}

void gate_admit_this_thread(void)
{
    this_caller()->inside = CALL_WORK;
}

#if defined(__x86_64__)

#define STUB_COUNT 4096 /* each entry point needs one, and another for each profiler */
#define STUB_BYTES 32
#define TEXT(number) #number
#define AS_TEXT(macro) TEXT(macro)

/* A stub's route never changes, because a profiler may have kept the stub's address. */
static struct {
    void *_Atomic target;
    struct entry *_Atomic entry;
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

void *gate_stub(void *target, struct entry *entry)
{
    size_t index = 0;
    while (index < route_count && (routes[index].target != target || routes[index].entry != entry))
        index++;
    if (index == STUB_COUNT)
        return NULL;
    if (index == route_count) {
        routes[index].target = target;
        routes[index].entry = entry;
        route_count++;
    }
    return gate_stubs + index * STUB_BYTES;
}

void *gate_target(const void *function)
{
    size_t index = ((uintptr_t)function - (uintptr_t)gate_stubs) / STUB_BYTES;
    return index < route_count ? routes[index].target : NULL;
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

/* A handler's own wait cannot be cut short, so one that is sure to wait does so beforehand. */
static bool waits_before_handler(const struct entry *entry)
{
    const char *name = entry->name;
    return phase_of(gate) != PHASE_OPEN &&
           (strstr(name, "MemAlloc") || strstr(name, "MemCreate") || only_releases(name));
}

/* Passes on whatever arguments any entry point could have, without knowing which it has. */
__attribute__((used)) int gate_call(PARAMETERS)
{
    entry_point *target = (entry_point *)routes[(int)stub_number].target;
    struct entry *entry = routes[(int)stub_number].entry;
    struct caller *caller = this_caller();

    /* A profiler makes calls from within a call. They must pass, so that the outer one can end. */
    enum call_kind outer = atomic_load_explicit(&caller->inside, memory_order_relaxed);
    if (outer == CALL_NONE && (!entry->handler || waits_before_handler(entry))) {
        enum verdict verdict = wait_at_gate(caller, entry->kind, entry, true);
        if (verdict != PASS)
            return verdict == ANSWER ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
    }
    if (outer == CALL_NONE && entry->handler) {
        int error = errno;
        gate_leave();
        int result = entry->handler(&(struct call){entry->name, entry, target, {a, b, c, d, e, f}});
        errno = error;
        return result;
    }
    int result = target(a, b, c, d, e, f, x0, x1, x2, x3, x4, x5, x6, 0, rest);
    if (entry->kind == CALL_WORK && outer == CALL_NONE)
        note_work(entry);
    atomic_store_explicit(&caller->inside, outer, memory_order_release);
    return result;
}

#else

/* entries.c recognises x86-64 code only, so elsewhere nothing asks for a stub. */
void *gate_stub(void *target, struct entry *entry)
{
    (void)target, (void)entry;
    return NULL;
}

void *gate_target(const void *function)
{
    (void)function;
    return NULL;
}

#endif
