/* Answers the calls that only read. They are no work, and get an answer while the process is
 * frozen. A call whose answer is not known waits like any other, since the driver would fail it. */
#include "room.h"

#include <string.h>

#define ATTRIBUTES 256
#define FACT_BYTES 256
/* A pool's attributes before this one are ints, and the others have 64 bits. */
#define FIRST_LONG_POOL_ATTRIBUTE 4
#define POOL_ATTRIBUTES 9
#define POOLS_REMEMBERED 4

enum fact { HANDLE, NAME, BUS_ID, TOTAL_MEMORY, UUID, DEFAULT_POOL, FACT_COUNT };

/* What the driver last answered. `stamp` is 0, or tells when that was. */
struct fact_answer {
    uint64_t stamp;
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
static bool recall(const struct fact_answer *known, uint64_t stamp, void *value, size_t room)
{
    if (atomic_flag_test_and_set(&facts_in_use))
        return false;
    bool fits = known->stamp == stamp && known->bytes <= room;
    if (fits)
        memmove(value, known->value, known->bytes);
    atomic_flag_clear(&facts_in_use);
    return fits;
}

static void remember(struct fact_answer *known, const void *value, size_t bytes, uint64_t stamp)
{
    if (bytes > FACT_BYTES || atomic_flag_test_and_set(&facts_in_use))
        return;
    known->stamp = stamp;
    known->bytes = bytes;
    memmove(known->value, value, bytes);
    atomic_flag_clear(&facts_in_use);
}

/* `bytes` is 0 for text. An answer is recalled only under the stamp that it was remembered with. */
static int read_or_recall(const struct call *call, struct fact_answer *known, uint64_t stamp,
                          char *value, size_t bytes, size_t room)
{
    bool has_entered = gate_enter_to_read();
    int result = CUDA_SUCCESS;
    if (!has_entered && known && recall(known, stamp, value, room))
        return result;
    if (!ask_driver(call, has_entered, &result) || !known)
        return result;
    size_t length = bytes ? bytes : strnlen(value, room) + 1;
    if (bytes || length < room) /* text that fills its room may have been cut */
        remember(known, value, length, stamp);
    return result;
}

/* With `bytes` of 0 the call is (text, room, device), and otherwise (value, device). */
static int get_fact(const struct call *call, enum fact fact, size_t bytes)
{
    char *value = (void *)call->arguments[0];
    int room = bytes ? (int)bytes : (int)call->arguments[1];
    uint32_t device = (uint32_t)call->arguments[bytes ? 1 : 2];
    bool has_place = value && room > 0 && device < MAX_GPUS;
    struct fact_answer *known = has_place ? &facts[device][fact] : NULL;
    return read_or_recall(call, known, guard_placement(), value, bytes, (size_t)room);
}

int on_get_device(const struct call *call) { return get_fact(call, HANDLE, sizeof(int)); }
int on_get_name(const struct call *call) { return get_fact(call, NAME, 0); }
int on_get_bus_id(const struct call *call) { return get_fact(call, BUS_ID, 0); }
int on_get_default_pool(const struct call *call) { return get_fact(call, DEFAULT_POOL, 8); }
int on_get_uuid(const struct call *call) { return get_fact(call, UUID, 16); }

/* cuDeviceTotalMem(total, device). The runtime asks once, before it makes a context. */
int on_get_total_memory(const struct call *call)
{
    uint64_t *total = (void *)call->arguments[0];
    await_sharer();
    answer_nvml_if_shared();
    int result = get_fact(call, TOTAL_MEMORY, sizeof *total);
    if (result == CUDA_SUCCESS && total && status->room.max_memory && await_restart())
        *total = within_cap(*total);
    return result;
}

static bool claim_place(_Atomic uint64_t *place, uint64_t pool)
{
    return atomic_compare_exchange_strong(place, &(uint64_t){0}, pool) || *place == pool;
}

/* cuMemPoolGetAttribute(pool, attribute, value). An answer holds until the process's next work. */
int on_get_pool_attribute(const struct call *call)
{
    static struct {
        _Atomic uint64_t pool;
        struct fact_answer answers[POOL_ATTRIBUTES];
    } pools[POOLS_REMEMBERED];
    uint32_t attribute = (uint32_t)call->arguments[1];
    void *value = (void *)call->arguments[2];
    size_t bytes = attribute < FIRST_LONG_POOL_ATTRIBUTE ? sizeof(int) : sizeof(uint64_t),
           place = 0;
    while (place < POOLS_REMEMBERED && !claim_place(&pools[place].pool, call->arguments[0]))
        place++;
    bool has_place = value && attribute < POOL_ATTRIBUTES && place < POOLS_REMEMBERED;
    struct fact_answer *known = has_place ? &pools[place].answers[attribute] : NULL;
    return read_or_recall(call, known, status->guard.last_work_at + 1, value, bytes, bytes);
}

/* cuMemGetInfo(free, total). A shared process is told what it could have. */
int on_get_memory_figures(const struct call *call)
{
    uint64_t *free = (void *)call->arguments[0], *total = (void *)call->arguments[1];
    bool has_entered = gate_enter_to_read();
    /* The device is looked up while it can be, for when the process is shared and frozen. */
    const struct device *device = describe_device(current_device(), has_entered);
    if (has_entered)
        gate_leave();
    const struct gpu_terms *terms = free && total ? figures_for(device) : NULL;
    if (terms && !status->copy.only_caps) {
        *free = *total = device->total_bytes;
        apply_figures(terms, free, total);
        return CUDA_SUCCESS;
    }
    int result;
    if (ask_driver(call, gate_enter_to_read(), &result) && terms) {
        apply_figures(terms, free, total);
    } else if (result == CUDA_SUCCESS && !device && gate_enter_to_read()) {
        describe_device(current_device(), true);
        gate_leave();
    }
    return result;
}
