/* Tells which process and which thread is calling, and what limits the process has. */
#include "core.h"

#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static _Atomic pid_t adopted;

void adopt_process(void)
{
    adopted = getpid();
}

/* This also recognises a child that was made without running the fork handlers. */
bool is_adopted_process(void)
{
    return adopted == getpid();
}

bool has_service_thread_name(void)
{
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return strncmp(name, "cuda", 4) == 0 && strspn(name + 4, "0123456789abcdef") == 11;
}

bool on_service_thread(void)
{
    return has_service_thread_name() && is_adopted_process();
}

uint64_t soft_limit(int resource)
{
    struct rlimit limit;
    return getrlimit(resource, &limit) == 0 ? limit.rlim_cur : RLIM_INFINITY;
}
