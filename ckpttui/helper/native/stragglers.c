/* Waits for threads that entered the driver before its entry points led through the gate.
 *
 * The gate never saw those calls begin, so /proc has to tell. After a lock there is no GPU work
 * left to wait for, and such a call ends as soon as its thread wakes up and gets to run.
 */
#include "guard.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define ENOUGH_CPU_TIME MILLISECOND
/* Longer than the driver's own sleeps. Whoever sleeps on after this is not waiting for the GPU. */
#define SLEEPER_PATIENCE (250 * MILLISECOND)
#define LOOK_INTERVAL (MILLISECOND / 4)
#define STACK_WORDS 48 /* enough to reach past libc's frames to whoever called it */

/* The fields of /proc/PID/task/TID/syscall. */
enum { CALL_NUMBER, FUTEX_TIMEOUT = 4, STACK_POINTER = 7, FIELD_COUNT = 9 };

enum sighting { CLEAR, RUNNABLE, ASLEEP_IN_LIBCUDA };

static bool read_at(const char *path, void *buffer, size_t bytes, uint64_t offset)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t got = pread(fd, buffer, bytes, (off_t)offset);
    close(fd);
    return got > 0;
}

/* `text` must start out zeroed. */
static bool read_about(pid_t thread, const char *file, char *text, size_t bytes)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", (int)thread, file);
    return read_at(path, text, bytes - 1, 0);
}

/* Its letter in /proc, or 0 if it has ended. */
static char state_of(pid_t thread)
{
    char text[64] = "";
    const char *name_end =
        read_about(thread, "stat", text, sizeof text) ? strrchr(text, ')') : NULL;
    return name_end ? name_end[2] : 0;
}

bool is_held_by_tracer(pid_t thread)
{
    return state_of(thread) == 't';
}

static enum sighting look_at(const struct libcuda *libcuda, pid_t thread)
{
    char state = state_of(thread), text[256] = "";
    if (state != 'S')
        return state == 'R' || state == 'D' ? RUNNABLE : CLEAR;
    /* Where the stack cannot be read, assume the worst. */
    if (!read_about(thread, "syscall", text, sizeof text))
        return ASLEEP_IN_LIBCUDA;
    if (text[0] == 'r')
        return RUNNABLE;

    uint64_t fields[FIELD_COUNT] = {0};
    const char *at = text;
    for (size_t i = 0; i < FIELD_COUNT && *at; i++, at += *at != '\0')
        fields[i] = parse_number(&at);
    /* This is how the driver holds a call until the unlock, which is safe. */
    if (fields[CALL_NUMBER] == SYS_futex && !fields[FUTEX_TIMEOUT])
        return CLEAR;

    void *stack[STACK_WORDS] = {0};
    if (!read_at("/proc/self/mem", stack, sizeof stack, fields[STACK_POINTER]))
        return ASLEEP_IN_LIBCUDA;
    for (size_t i = 0; i < STACK_WORDS; i++)
        if (is_code(libcuda, stack[i]))
            return ASLEEP_IN_LIBCUDA;
    return CLEAR;
}

static uint64_t cpu_time(pid_t thread)
{
    /* The kernel's name for another thread's clock, as pthread_getcpuclockid() makes it. */
    clockid_t clock = (clockid_t)(~(unsigned)thread << 3 | 6);
    struct timespec time;
    if (clock_gettime(clock, &time) != 0)
        return now() / 100; /* no such clock here: allow a hundred times as long instead */
    return (uint64_t)time.tv_sec * 1000 * MILLISECOND + (uint64_t)time.tv_nsec;
}

static bool await_thread(const struct libcuda *libcuda, pid_t thread, uint64_t began,
                         uint64_t deadline)
{
    char name[32] = "";
    if (!read_about(thread, "comm", name, sizeof name) || strcmp(name, "cuda-EvtHandlr\n") == 0 ||
        strcmp(name, HELPER_THREAD_NAME "\n") == 0 || thread == syscall(SYS_gettid))
        return true;

    uint64_t enough = cpu_time(thread) + ENOUGH_CPU_TIME;
    for (;; pause_for(LOOK_INTERVAL)) {
        enum sighting sighting = look_at(libcuda, thread);
        if (sighting == CLEAR || cpu_time(thread) > enough ||
            (sighting == ASLEEP_IN_LIBCUDA && now() > began + SLEEPER_PATIENCE))
            return true;
        if (now() > deadline)
            return false;
    }
}

static bool await_each_thread(const struct libcuda *libcuda, uint64_t began, uint64_t deadline)
{
    int directory = open("/proc/self/task", O_RDONLY | O_CLOEXEC);
    if (directory < 0) {
        pause_for(SLEEPER_PATIENCE);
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

/* Twice, because a thread that looked held may only have been waiting for another one's mutex. */
bool await_stragglers(const struct libcuda *libcuda, uint64_t deadline)
{
    uint64_t began = now();
    return await_each_thread(libcuda, began, deadline) &&
           await_each_thread(libcuda, began, deadline);
}
