/* The helper's own calls to libcuda, and what it has learnt of the devices through them. */
#include "room.h"

struct driver driver;
_Atomic uint64_t memory_changes, memory_taken;

bool find_driver_functions(const struct libcuda *libcuda)
{
#define AND_FIND(name) &&(driver.name = find_function(libcuda, #name))
    return true DRIVER_FUNCTIONS(AND_FIND);
}

int current_device(void)
{
    int ordinal;
    return driver.cuCtxGetDevice((uintptr_t)&ordinal) == CUDA_SUCCESS ? ordinal : -1;
}

const struct device *describe_device(int ordinal, bool is_inside_gate)
{
    enum progress { UNKNOWN, BEING_STORED, KNOWN };
    static _Atomic enum progress progress[MAX_GPUS];
    static struct device devices[MAX_GPUS];
    if (ordinal < 0 || ordinal >= MAX_GPUS)
        return NULL;
    if (progress[ordinal] == UNKNOWN) {
        struct device found;
        if (!is_inside_gate || driver.cuDeviceGetUuid_v2((uintptr_t)found.uuid, ordinal) ||
            driver.cuDeviceTotalMem_v2((uintptr_t)&found.total_bytes, ordinal))
            return NULL;
        if (atomic_compare_exchange_strong(&progress[ordinal], &(enum progress){UNKNOWN},
                                           BEING_STORED)) {
            devices[ordinal] = found;
            progress[ordinal] = KNOWN;
        }
    }
    for (unsigned spins = 0; progress[ordinal] != KNOWN;)
        spin_or_sleep(&spins);
    return &devices[ordinal];
}
