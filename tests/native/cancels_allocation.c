/* Starts a thread that allocates 100 MiB through the stand-in's libcuda, and cancels it. */
#include <pthread.h>
#include <stdint.h>

static pthread_t thread;

static void *allocate(void *function)
{
    uint64_t address;
    ((int (*)(uint64_t *, uint64_t))function)(&address, 100 << 20);
    return NULL;
}

void start_allocating(void *function)
{
    pthread_create(&thread, NULL, allocate, function);
}

void cancel_allocating(void)
{
    pthread_cancel(thread);
    pthread_join(thread, NULL);
}
