/* Helper threads that the application does not notice, and the clock. */
#include "helper.h"

#include <signal.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NANOSECONDS 1000000000

uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * NANOSECONDS + (uint64_t)time.tv_nsec;
}

void pause_for(uint64_t nanoseconds)
{
    struct timespec time = {nanoseconds / NANOSECONDS, nanoseconds % NANOSECONDS};
    nanosleep(&time, NULL);
}

/* Within the thread's affinity, and within the cgroup quota that ckpttui passes on. */
size_t usable_cpus(void)
{
    /* A raw call: an unversioned sched_getaffinity binds to glibc's oldest, other signature. */
    unsigned long mask[128] = {0};
    size_t cpus = 0;
    if (syscall(SYS_sched_getaffinity, 0, sizeof mask, mask) > 0)
        for (size_t i = 0; i < sizeof mask / sizeof *mask; i++)
            cpus += (size_t)__builtin_popcountl(mask[i]);

    size_t limit = status->cpu_limit;
    if (limit && cpus > limit)
        cpus = limit;
    return cpus < 1 ? 1 : cpus > MAX_THREADS ? MAX_THREADS : cpus;
}

/* The new thread blocks every signal, so none meant for the application lands on it. */
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(thread, NULL, run, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

/* A new thread inherits the service thread's name, by which other tools would find it. */
void name_helper_thread(void)
{
    prctl(PR_SET_NAME, HELPER_THREAD_NAME);
}
