/* Starts the helper's threads so that the application does not notice them, and keeps time. */
#include "core.h"

#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define NANOSECONDS 1000000000
#define SHORT_SLEEP 50000 /* ns */
#define SHORT_SLEEPS 20
#define LONG_SLEEP 1000000
#define MOST_NUMA_NODES 8
#define MAX_THREADS 32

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

/* The sleeps grow, because threads that kept waking after a copy would slow its teardown. */
void spin_or_sleep(unsigned *spins)
{
    if (++*spins > SPINS_BEFORE_SLEEP)
        pause_for(*spins > SPINS_BEFORE_SLEEP + SHORT_SLEEPS ? LONG_SLEEP : SHORT_SLEEP);
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    __asm__ volatile("yield");
#endif
}

static size_t count_cpus(const uint64_t *mask)
{
    size_t cpus = 0;
    for (size_t i = 0; i < CPU_MASK_WORDS; i++)
        cpus += (size_t)__builtin_popcountl(mask[i]);
    return cpus;
}

/* Fills `mask` with this thread's CPUs. True if it was narrowed to those near the GPU. */
static bool choose_cpus(uint64_t *mask)
{
    /* An unversioned sched_getaffinity() binds to glibc's oldest, which has other parameters. */
    uint64_t allowed[128] = {0};
    syscall(SYS_sched_getaffinity, 0, sizeof allowed, allowed);
    for (size_t i = 0; i < CPU_MASK_WORDS; i++)
        mask[i] = allowed[i] & status->near_cpus[i];
    /* A few near cores would be slower than many far ones. */
    if (count_cpus(mask) && count_cpus(mask) >= count_cpus(allowed) / MOST_NUMA_NODES)
        return true;
    memmove(mask, allowed, CPU_MASK_WORDS * sizeof *mask);
    return false;
}

/* The count stays within the thread's affinity, and the cgroup quota that ckpttui passes on. */
size_t usable_cpus(void)
{
    /* Threads that spin use up CPU time, and the kernel kills a process at this limit. */
    if (soft_limit(RLIMIT_CPU) != RLIM_INFINITY)
        return 1;
    uint64_t mask[CPU_MASK_WORDS];
    choose_cpus(mask);
    size_t cpus = count_cpus(mask), limit = status->cpu_limit;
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

void become_helper_thread(void)
{
    /* A new thread inherits the service thread's name, by which other tools would find it. */
    prctl(PR_SET_NAME, HELPER_THREAD_NAME);
    /* The pages that it faults in then come from the GPU's node too, while that has room. */
    uint64_t mask[CPU_MASK_WORDS];
    if (choose_cpus(mask))
        syscall(SYS_sched_setaffinity, 0, sizeof mask, mask);
}

struct task {
    void (*work)(void *);
    void *argument;
};

static void *run_task(void *argument)
{
    struct task *task = argument;
    become_helper_thread();
    task->work(task->argument);
    return NULL;
}

void on_every_cpu(void (*work)(void *), void *argument)
{
    pthread_t threads[MAX_THREADS];
    struct task task = {work, argument};
    size_t started = 0, wanted = usable_cpus() - 1;
    while (started < wanted && start_thread(&threads[started], run_task, &task))
        started++;
    work(argument);
    while (started)
        pthread_join(threads[--started], NULL);
}
