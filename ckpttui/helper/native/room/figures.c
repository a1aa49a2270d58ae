/* Answers the calls that only read. They are no work, and get an answer while the process is
 * frozen. A call whose answer is not known waits like any other, since the driver would fail it. */
#include "room.h"

#include <string.h>

#define ATTRIBUTES 256
#define FACT_BYTES 256

enum fact { HANDLE, NAME, BUS_ID, TOTAL_MEMORY, UUID, FACT_COUNT };

/* What the driver last answered. `placement` is 0, or tells for which GPUs that was. */
struct fact_answer {
    uint64_t placement;
    size_t bytes;
    char value[FACT_BYTES];
};

static struct fact_answer facts[MAX_GPUS][FACT_COUNT];
static atomic_flag facts_in_use = ATOMIC_FLAG_INIT;
/* The high half of each is the placement. */
static _Atomic uint64_t attributes[MAX_GPUS][ATTRIBUTES];

/* Makes the call, and returns true if it succeeded. It counts as work only if it had to wait. */
static bool ask_driver(const struct call *call, bool has_entered, int *result)
{
    if (!has_entered)
        gate_enter(call);
    *result = make_call(call);
    has_entered ? gate_leave() : gate_leave_after_work(call);
    return *result == CUDA_SUCCESS;
}

/* cuDeviceGetAttribute(value, attribute, device) */
int on_get_attribute(const struct call *call)
{
    uint32_t *value = (void *)call->arguments[0];
    uint32_t attribute = (uint32_t)call->arguments[1], device = (uint32_t)call->arguments[2];
    _Atomic uint64_t unkept = 0;
    bool has_place = value && device < MAX_GPUS && attribute < ATTRIBUTES;
    _Atomic uint64_t *kept = has_place ? &attributes[device][attribute] : &unkept;
    uint64_t known = *kept, placement = guard_placement();
    bool has_entered = gate_enter_to_read();
    int result = CUDA_SUCCESS;
    if (!has_entered && known >> 32 == placement)
        *value = (uint32_t)known;
    else if (ask_driver(call, has_entered, &result) && value)
        *kept = placement << 32 | *value;
    return result;
}

/* Nobody waits for the table. A thread that finds it in use goes without. */
static bool recall(const struct fact_answer *known, void *value, size_t room)
{
    if (atomic_flag_test_and_set(&facts_in_use))
        return false;
    bool fits = known->placement == guard_placement() && known->bytes <= room;
    if (fits)
        memmove(value, known->value, known->bytes);
    atomic_flag_clear(&facts_in_use);
    return fits;
}

static void remember(struct fact_answer *known, const void *value, size_t bytes, uint64_t placement)
{
    if (bytes > FACT_BYTES || atomic_flag_test_and_set(&facts_in_use))
        return;
    known->placement = placement;
    known->bytes = bytes;
    memmove(known->value, value, bytes);
    atomic_flag_clear(&facts_in_use);
}

/* With `bytes` of 0 the call is (text, room, device), and otherwise (value, device). */
static int get_fact(const struct call *call, enum fact fact, size_t bytes)
{
    char *value = (void *)call->arguments[0];
    int room = bytes ? (int)bytes : (int)call->arguments[1];
    uint32_t device = (uint32_t)call->arguments[bytes ? 1 : 2];
    bool has_place = value && room > 0 && device < MAX_GPUS;
    struct fact_answer *known = has_place ? &facts[device][fact] : NULL;
    uint64_t placement = guard_placement();
    bool has_entered = gate_enter_to_read();
    int result = CUDA_SUCCESS;
    if (!has_entered && known && recall(known, value, (size_t)room))
        return result;
    if (!ask_driver(call, has_entered, &result) || !known)
        return result;
    size_t length = bytes ? bytes : strnlen(value, (size_t)room) + 1;
    if (bytes || length < (size_t)room) /* text that fills its room may have been cut */
        remember(known, value, length, placement);
    return result;
}

int on_get_device(const struct call *call) { return get_fact(call, HANDLE, sizeof(int)); }
int on_get_name(const struct call *call) { return get_fact(call, NAME, 0); }
int on_get_bus_id(const struct call *call) { return get_fact(call, BUS_ID, 0); }
int on_get_total_memory(const struct call *call) { return get_fact(call, TOTAL_MEMORY, 8); }
int on_get_uuid(const struct call *call) { return get_fact(call, UUID, 16); }

/* cuMemGetInfo(free, total). A shared process is told what it could have. */
int on_get_memory_figures(const struct call *call)
{
    uint64_t *free = (void *)call->arguments[0], *total = (void *)call->arguments[1];
    bool has_entered = gate_enter_to_read();
    /* The device is looked up while it can be, for when the process is shared and frozen. */
    const struct device *device = describe_device(current_device(), has_entered);
    if (has_entered)
        gate_leave();
    const struct gpu_terms *terms = is_shared() ? terms_for(device) : NULL;
    if (terms && free && total && await_figures()) {
        uint64_t most = status->room.max_memory, obtainable = terms->obtainable;
        *total = most && most < device->total_bytes ? most : device->total_bytes;
        *free = obtainable < *total ? obtainable : *total;
        return CUDA_SUCCESS;
    }
    int result;
    if (ask_driver(call, gate_enter_to_read(), &result) && !device && gate_enter_to_read()) {
        describe_device(current_device(), true);
        gate_leave();
    }
    return result;
}
