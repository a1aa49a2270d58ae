/* The page that the helper shares with ckpttui. As a memfd it can be reached without ptrace. */
#include "helper.h"

#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct status unpublished;
struct status *status = &unpublished;

bool status_publish(uint64_t options, uint64_t cpu_limit)
{
    char name[48];
    snprintf(name, sizeof name, "ckpttui-boost-status-%d", (int)getpid());
    /* Not memfd_create(): glibc before 2.27 lacks it. */
    int fd = (int)syscall(SYS_memfd_create, name, MFD_CLOEXEC);
    if (fd < 0)
        return false;

    struct status *shared = MAP_FAILED;
    if (ftruncate(fd, sizeof *shared) == 0)
        shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (shared == MAP_FAILED) {
        close(fd);
        return false;
    }
    shared->options = options;
    shared->cpu_limit = cpu_limit;
    shared->abi = STATUS_ABI;
    status = shared;
    return true;
}
