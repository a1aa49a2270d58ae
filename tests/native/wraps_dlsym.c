/* Preloaded, this wraps dlsym as GPU-sharing libraries do. RTLD_NEXT then counts from here. */
#define _GNU_SOURCE
#include <dlfcn.h>

void *dlsym(void *library, const char *name)
{
    void *(*real)(void *, const char *) = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
    void *volatile found = real(library, name); /* a tail call would hide this frame */
    return found;
}
