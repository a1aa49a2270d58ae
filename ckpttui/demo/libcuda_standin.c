/* Stands in for libcuda as boost sees it: a library of that name which reaches libc through its
 * own JUMP_SLOT entries. The stand-in process makes its transfers through these functions. */
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

static void *idle(void *unused)
{
    return unused;
}

/* A preloaded boost notices libcuda when it starts a thread. */
void standin_init(void)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, idle, NULL) == 0)
        pthread_join(thread, NULL);
}

int standin_poll(struct pollfd *fds, nfds_t count, int timeout)
{
    return poll(fds, count, timeout);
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
