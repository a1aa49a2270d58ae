/* Stands in for NVML, which counts how often it was opened and holds a device meanwhile. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#define UNINITIALIZED 1

int openings;
static int device;
static void *shared_page;

int nvmlInit_v2(void)
{
    if (!openings++) {
        device = open(DEVICE, O_RDONLY | O_CLOEXEC);
        shared_page = mmap(0, 4096, PROT_READ, MAP_SHARED, device, 0);
    }
    return 0;
}

int nvmlShutdown(void)
{
    if (!openings)
        return UNINITIALIZED;
    if (!--openings) {
        munmap(shared_page, 4096);
        close(device);
    }
    return 0;
}
