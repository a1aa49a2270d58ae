/* Makes pthread_create fail for as long as the file that NO_MORE_THREADS names exists. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument)
{
    __typeof__(&pthread_create) next = dlsym(RTLD_NEXT, "pthread_create");
    if (access(getenv("NO_MORE_THREADS"), F_OK) == 0)
        return EAGAIN;
    return next(thread, attributes, run, argument);
}
