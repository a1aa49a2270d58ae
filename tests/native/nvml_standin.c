/* Stands in for libnvidia-ml.so.1: the simulation's first GPU, of 256 MiB with 7 MiB free. */
#include <stdint.h>
#include <stdio.h>

int nvmlDeviceGetUUID(uintptr_t card, char *text, unsigned room)
{
    snprintf(text, room, "GPU-%08x-0000-0000-0000-000000000000", (unsigned)card);
    return 0;
}

int nvmlDeviceGetMemoryInfo(uintptr_t card, uint64_t *memory)
{
    if (!card)
        return 2;
    memory[0] = 256 << 20, memory[1] = 7 << 20, memory[2] = 249 << 20;
    return 0;
}
