/* Waits for threads that entered the driver before its entry points led through the gate.
 *
 * The gate never saw those calls begin, so /proc has to tell. After a lock there is no GPU work
 * left to wait for, and such a call ends as soon as its thread wakes up and gets to run.
 */
#include "guard.h"

#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define ENOUGH_CPU_TIME MILLISECOND
/* A thread that sleeps for longer than this is not waiting for the GPU. */
#define LONGEST_DRIVER_SLEEP (250 * MILLISECOND)
#define POLL_INTERVAL (MILLISECOND / 4)
#define STACK_WORDS 48 /* enough to reach past libc's frames to whoever called it */

/* The fields of /proc/PID/task/TID/syscall. */
enum { CALL_NUMBER, FUTEX_TIMEOUT = 4, STACK_POINTER = 7, FIELD_COUNT = 9 };

enum activity { HARMLESS, RUNNABLE, ASLEEP_IN_LIBCUDA };

static enum activity activity_of(const struct libcuda *libcuda, pid_t thread)
{
    char state = thread_state(thread), text[256] = "";
    if (gate_holds(thread))
        return HARMLESS;
    if (state != 'S')
        return state == 'R' || state == 'D' ? RUNNABLE : HARMLESS;
    /* Where the stack cannot be read, assume the worst. */
    if (!read_task_file(thread, "syscall", text, sizeof text))
        return ASLEEP_IN_LIBCUDA;
    if (text[0] == 'r')
        return RUNNABLE;

    uint64_t fields[FIELD_COUNT] = {0};
    const char *at = text;
    for (size_t i = 0; i < FIELD_COUNT && *at; i++, at += *at != '\0')
        fields[i] = parse_number(&at);
    /* This is how the driver holds a call until the unlock, which is safe. */
    if (fields[CALL_NUMBER] == SYS_futex && !fields[FUTEX_TIMEOUT])
        return HARMLESS;

    void *stack[STACK_WORDS] = {0};
    if (!read_at("/proc/self/mem", stack, sizeof stack, fields[STACK_POINTER]))
        return ASLEEP_IN_LIBCUDA;
    for (size_t i = 0; i < STACK_WORDS; i++)
        if (is_code(libcuda, stack[i]))
            return ASLEEP_IN_LIBCUDA;
    return HARMLESS;
}

static uint64_t cpu_time(pid_t thread)
{
    /* The kernel's name for another thread's clock, as pthread_getcpuclockid() makes it. */
    clockid_t clock = (clockid_t)(~(unsigned)thread << 3 | 6);
    struct timespec time;
    if (clock_gettime(clock, &time) != 0)
        return now() / 100; /* without that clock, wait a hundred times as long */
    return (uint64_t)time.tv_sec * 1000 * MILLISECOND + (uint64_t)time.tv_nsec;
}

static bool await_thread(const struct libcuda *libcuda, pid_t thread, uint64_t began,
                         uint64_t deadline)
{
    char name[32] = "";
    if (!read_task_file(thread, "comm", name, sizeof name) || thread == syscall(SYS_gettid) ||
        strcmp(name, "cuda-EvtHandlr\n") == 0 || strcmp(name, HELPER_THREAD_NAME "\n") == 0)
        return true;

    uint64_t enough = cpu_time(thread) + ENOUGH_CPU_TIME;
    for (;; pause_for(POLL_INTERVAL)) {
        enum activity activity = activity_of(libcuda, thread);
        if (activity == HARMLESS || cpu_time(thread) > enough ||
            (activity == ASLEEP_IN_LIBCUDA && now() > began + LONGEST_DRIVER_SLEEP))
            return true;
        if (now() > deadline)
            return false;
    }
}

static bool await_each_thread(const struct libcuda *libcuda, uint64_t began, uint64_t deadline)
{
    int directory = open("/proc/self/task", O_RDONLY | O_CLOEXEC);
    if (directory < 0) {
        pause_for(LONGEST_DRIVER_SLEEP);
        return true;
    }
    bool clear = true;
    _Alignas(struct dirent64) char listing[4096];
    long bytes;
    while (clear && (bytes = syscall(SYS_getdents64, directory, listing, sizeof listing)) > 0) {
        for (char *at = listing; clear && at < listing + bytes;) {
            const struct dirent64 *entry = (void *)at;
            const char *name = entry->d_name;
            pid_t thread = (pid_t)parse_number(&name);
            clear = !thread || await_thread(libcuda, thread, began, deadline);
            at += entry->d_reclen;
        }
    }
    close(directory);
    return clear;
}

/* It makes two passes, since a thread that seemed held may only have been waiting for a mutex. */
bool await_ungated_calls(const struct libcuda *libcuda, uint64_t deadline)
{
    uint64_t began = now();
    return await_each_thread(libcuda, began, deadline) &&
           await_each_thread(libcuda, began, deadline);
}
