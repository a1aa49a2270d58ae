/* Stands in for libcuda as the helper sees it. It reaches libc through its own JUMP_SLOT entries,
 * and its entry points have the real ones' shape, and kill a checkpointed process as those do. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { RUNNING, LOCKED, CHECKPOINTED };
enum { SUCCESS, INVALID_VALUE, NOT_INITIALIZED = 3, OPERATING_SYSTEM = 304, NOT_READY = 600 };

static _Atomic uint64_t state, kernel_ends_at, wakes_after = 1000000;
static pid_t owner;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static void *idle(void *unused)
{
    return unused;
}

/* A preloaded helper notices libcuda when it starts a thread. */
void standin_init(void)
{
    pthread_t thread;
    owner = getpid();
    if (pthread_create(&thread, NULL, idle, NULL) == 0)
        pthread_join(thread, NULL);
}

int standin_poll(struct pollfd *fds, nfds_t count, int timeout)
{
    return poll(fds, count, timeout);
}

ssize_t standin_read(int fd, void *buffer, size_t bytes)
{
    return read(fd, buffer, bytes);
}

ssize_t standin_write(int fd, const void *buffer, size_t bytes)
{
    return write(fd, buffer, bytes);
}

void *standin_mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    return mmap(address, bytes, protection, flags, fd, offset);
}

int standin_munmap(void *address, size_t bytes)
{
    return munmap(address, bytes);
}

void *standin_memcpy(void *to, const void *from, size_t bytes)
{
    return memcpy(to, from, bytes);
}

int standin_ioctl(int fd, unsigned long request, void *argument)
{
    return ioctl(fd, request, argument);
}

void standin_set_state(uint64_t value)
{
    pthread_mutex_lock(&mutex);
    state = value;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

void standin_set_kernel_ends_at(uint64_t nanoseconds)
{
    kernel_ends_at = nanoseconds;
}

/* How long a synchronisation sleeps between two looks at the kernel. */
void standin_set_wakes_after(uint64_t nanoseconds)
{
    wakes_after = nanoseconds;
}

static int query(void)
{
    if (getpid() != owner)
        return NOT_INITIALIZED;
    if (state == CHECKPOINTED)
        raise(SIGSEGV);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec < kernel_ends_at ? NOT_READY : SUCCESS;
}

static int synchronize(void)
{
    int result;
    while ((result = query()) == NOT_READY)
        nanosleep(&(struct timespec){wakes_after / 1000000000, wakes_after % 1000000000}, NULL);
    return result;
}

static int await_unlock(void)
{
    if (getpid() != owner)
        return NOT_INITIALIZED;
    pthread_mutex_lock(&mutex);
    while (state != RUNNING)
        pthread_cond_wait(&changed, &mutex);
    pthread_mutex_unlock(&mutex);
    return SUCCESS;
}

/* Five of these arguments travel on the stack. */
static int launch(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f,
                  uint64_t g, uint64_t h, uint64_t i, uint64_t j, uint64_t k)
{
    const uint64_t given[] = {a, b, c, d, e, f, g, h, i, j, k};
    for (size_t at = 0; at < sizeof given / sizeof *given; at++)
        if (given[at] != at + 1)
            return INVALID_VALUE;
    return await_unlock();
}

static int set_float(uint64_t one, float half)
{
    return one == 1 && half == 0.5f ? await_unlock() : INVALID_VALUE;
}

static int copy_and_wait(void)
{
    int result = await_unlock();
    return result ? result : synchronize();
}

static int ask_the_device(void)
{
    return state == CHECKPOINTED ? OPERATING_SYSTEM : SUCCESS;
}

static int harmless(void)
{
    return SUCCESS;
}

__attribute__((used)) static int shut_down;

/* A test plays profiler by writing to `standin_slot_NAME`. */
#if defined(__x86_64__)
#define ENTRY(name, function)                                                    \
    __attribute__((used)) static void *slot_##name = (void *)function;           \
    void **standin_slot_##name = &slot_##name;                                   \
    __asm__(".pushsection .text\n.globl " #name "\n.type " #name ", @function\n" \
            #name ": cmpl $0x321cba00, shut_down(%rip)\n"                        \
            "je 1f\njmp *slot_" #name "(%rip)\n"                                 \
            "1: mov $4, %eax\nret\n.popsection")
#else
#define ENTRY(name, function) __typeof__(function) name __attribute__((alias(#function)))
#endif

ENTRY(cuCtxSynchronize, synchronize);
ENTRY(cuStreamSynchronize_ptsz, synchronize);
ENTRY(cuStreamQuery, query);
ENTRY(cuEventElapsedTime, query);
ENTRY(cuMemGetInfo_v2, ask_the_device);
ENTRY(cuLaunchKernel, launch);
ENTRY(cuParamSetf, set_float);
ENTRY(cuMemcpyDtoH_v2, copy_and_wait);
ENTRY(cuCtxSetCurrent, harmless);
ENTRY(cuStreamIsCapturing, harmless);
ENTRY(cuCtxGetCurrent, harmless);
ENTRY(cuInventedNextYear, query);

#ifdef STANDIN_ODD_ENTRY
int cuWithoutASlot(void)
{
    return query();
}
#endif
