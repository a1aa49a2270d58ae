/* Preloaded, stands in for the kernel module: the GPU is full while the file $GPU_FULL exists. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int ioctl(int fd, unsigned long request, void *argument)
{
    if ((request & 0xFFFF) != ('F' << 8 | 0x2B))
        return (int)syscall(SYS_ioctl, fd, request, argument);
    uint32_t *call = argument;
    uint64_t *parameters = *(uint64_t **)(call + 4);
    /* The real one spoils what it was given, so a caller who tries again must put that back. */
    if (call[10] || parameters[0])
        abort();
    if (access(getenv("GPU_FULL"), F_OK) == 0) {
        call[10] = 0x51;
        memset(parameters, 0xEE, 128);
    }
    return 0;
}
