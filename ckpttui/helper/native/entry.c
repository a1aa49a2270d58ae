/* The two ways in: loaded into a running process, or preloaded by `ckpttui run`. */
#include "helper.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

/* Attached, this runs on the service thread, and ckpttui then sets the options. */
__attribute__((constructor)) static void on_load(void)
{
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    if (strncmp(name, "cuda", 4) == 0 && strlen(name) == 15)
        install_hooks(NULL, 0, 0);
}

static uint64_t setting(const char *name, uint64_t otherwise)
{
    const char *text = getenv(name);
    return text ? parse_number(&text) : otherwise;
}

typedef int create_function(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

/* Preloaded, the helper is there before libcuda, and notices it when it starts its service thread.
 * This is the only symbol exported; after an attach nothing binds to it. */
__attribute__((visibility("default"))) int pthread_create(pthread_t *thread,
                                                          const pthread_attr_t *attributes,
                                                          void *(*run)(void *), void *argument)
{
    static create_function *_Atomic next;
    int error = errno;
    if (!next)
        next = (create_function *)dlsym(RTLD_NEXT, "pthread_create");
    install_hooks((const void *)run,
                  setting("CKPTTUI_BOOST_OPTIONS", ALL_SPEEDUPS | OPTION_GUARD),
                  setting("CKPTTUI_BOOST_CPUS", 0));
    errno = error;
    return next ? next(thread, attributes, run, argument) : EAGAIN;
}
