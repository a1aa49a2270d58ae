/* Creates the status page. It is a memfd, so ckpttui can reach it without ptrace. */
#include "core.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static struct status private_status;
struct status *status = &private_status;
int status_fd = -1;

bool status_create(uint64_t options, uint64_t cpu_limit)
{
    /* Sizing the file would raise SIGXFSZ, which kills the process. */
    if (soft_limit(RLIMIT_FSIZE) < sizeof *status)
        return false;
    char name[48];
    snprintf(name, sizeof name, "ckpttui-boost-status-%d", (int)getpid());
    /* glibc before 2.27 has no memfd_create(). */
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
    shared->guard.state = GUARD_UNSUPPORTED; /* until the guard has started */
    status_fd = fd;
    status = shared;
    return true;
}

void status_reset_in_child(void)
{
    status = &private_status;
}

void ring_bell(void)
{
    status->bell++;
    syscall(SYS_futex, &status->bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}
