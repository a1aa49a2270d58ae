/* Recognises libcuda's entry points, and points the slots that they call through at the gate.
 *
 * An entry point first checks that libcuda has not been shut down, and then calls its slot:
 *
 *     cmpl $0x321cba00, flag(%rip)
 *     ...
 *     call *slot(%rip)        (or jmp)
 */
#include "guard.h"

#include <string.h>

#define MAX_ENTRIES 2048
#define CHECK_WITHIN 32 /* bytes from the function's start */
#define CALL_WITHIN 80  /* bytes from the check */
#define CHECK_BYTES 10
#define CALL_BYTES 6

/* Names are given without the suffixes _v2, _ptsz and their like. */
static const struct {
    const char *name;
    enum call_kind kind;
} kinds[] = {
    {"cuCtxSynchronize", CALL_QUERY},
    {"cuEventQuery", CALL_QUERY},
    {"cuEventSynchronize", CALL_QUERY},
    {"cuStreamQuery", CALL_QUERY},
    {"cuStreamSynchronize", CALL_QUERY},

    {"cuCtxPopCurrent", CALL_LOOKUP},
    {"cuCtxPushCurrent", CALL_LOOKUP},
    {"cuCtxSetCurrent", CALL_LOOKUP},
    {"cuDevicePrimaryCtxGetState", CALL_LOOKUP},
    {"cuPointerGetAttribute", CALL_LOOKUP},
    {"cuStreamGetCaptureInfo", CALL_LOOKUP},
    {"cuStreamIsCapturing", CALL_LOOKUP},
    {"cuStreamWaitEvent", CALL_LOOKUP},

    {"cuCtxGetCurrent", CALL_NONE},
    {"cuCtxGetDevice", CALL_NONE},
    {"cuDeviceGetCount", CALL_NONE},
    {"cuDriverGetVersion", CALL_NONE},
    {"cuGetErrorName", CALL_NONE},
    {"cuGetErrorString", CALL_NONE},
    {"cuGetProcAddress", CALL_NONE},
    {"cuThreadExchangeStreamCaptureMode", CALL_NONE},
};

/* These have no slot in any libcuda, and are no part of CUDA's public API. */
static const char *const slotless[] = {"cuEGLApiInit", "cuMemGetAttribute"};

static struct entry entries[MAX_ENTRIES];
static handler_finder *handler_for;
static size_t entry_count;
static struct libcuda library;

static bool starts_with(const char *name, const char *start)
{
    return strncmp(name, start, strlen(start)) == 0;
}

static bool is_version_of(const char *name, const char *base)
{
    return starts_with(name, base) && (name[strlen(base)] == '\0' || name[strlen(base)] == '_');
}

static enum call_kind kind_of(const char *name)
{
    /* A process may freeze and thaw itself with these. */
    if (starts_with(name, "cuCheckpoint"))
        return CALL_NONE;
    for (size_t i = 0; i < COUNT(kinds); i++)
        if (is_version_of(name, kinds[i].name))
            return kinds[i].kind;
    return CALL_WORK;
}

static bool is_shutdown_check(const uint8_t *code)
{
    return memcmp(code, "\x81\x3d", 2) == 0 && memcmp(code + 6, "\x00\xba\x1c\x32", 4) == 0;
}

static void *slot_called_at(const struct libcuda *libcuda, const uint8_t *code)
{
    if (code[0] != 0xff || (code[1] != 0x15 && code[1] != 0x25))
        return NULL;
    int32_t distance;
    memmove(&distance, code + 2, sizeof distance);
    void **slot = (void **)((uintptr_t)code + CALL_BYTES + (uintptr_t)(intptr_t)distance);
    return (uintptr_t)slot % sizeof *slot == 0 && is_writable(libcuda, slot) && *slot ? slot : NULL;
}

/* The length of a jump with which another library has overwritten a function's start, or 0. Such a
 * library runs the overwritten instructions elsewhere, and comes back before the call to the slot.
 */
static size_t detour_bytes(const uint8_t *code)
{
    size_t skipped = memcmp(code, "\xf3\x0f\x1e\xfa", 4) == 0 ? 4 : 0; /* endbr64 */
    const uint8_t *at = code + skipped;
    if (at[0] == 0xe9) /* jmp, relative */
        return skipped + 5;
    if (memcmp(at, "\xff\x25\0\0\0\0", 6) == 0) /* jmp, to the address that follows */
        return skipped + 14;
    if (memcmp(at, "\x48\xb8", 2) == 0 && memcmp(at + 10, "\xff\xe0", 2) == 0) /* through %rax */
        return skipped + 12;
    if (memcmp(at, "\x49\xbb", 2) == 0 && memcmp(at + 10, "\x41\xff\xe3", 3) == 0) /* and %r11 */
        return skipped + 13;
    return 0;
}

/* Where the function goes on after its check. A detour may have taken the place of that. */
static const uint8_t *after_check(const struct libcuda *libcuda, const uint8_t *code)
{
    size_t detour = detour_bytes(code);
    for (const uint8_t *at = code + detour; at <= code + CHECK_WITHIN; at++) {
        if (!is_code(libcuda, at + CHECK_BYTES))
            return NULL;
        if (is_shutdown_check(at))
            return at + CHECK_BYTES;
        if (detour && slot_called_at(libcuda, at))
            break;
    }
    return detour ? code + detour : NULL;
}

static void *slot_of(const struct libcuda *libcuda, const uint8_t *code)
{
    const uint8_t *start = after_check(libcuda, code);
    size_t within = CALL_WITHIN + (detour_bytes(code) ? CHECK_WITHIN : 0);
    for (const uint8_t *at = start; start && at < start + within; at++) {
        /* A second check belongs to the next function. */
        if (!is_code(libcuda, at + CHECK_BYTES) || is_shutdown_check(at))
            break;
        void *slot = slot_called_at(libcuda, at);
        if (slot)
            return slot;
    }
    return NULL;
}

static bool note_entry(const struct libcuda *libcuda, const char *name, const uint8_t *code)
{
    if (!starts_with(name, "cu") || name[2] < 'A' || name[2] > 'Z')
        return true;
    for (size_t i = 0; i < COUNT(slotless); i++)
        if (is_version_of(name, slotless[i]))
            return true;

    struct entry found = {slot_of(libcuda, code), name, kind_of(name), NULL, 0};
    found.handler = handler_for ? handler_for(name) : NULL;
    if (!found.slot || entry_count == MAX_ENTRIES)
        return false;
    for (size_t i = 0; i < entry_count; i++) {
        if (entries[i].slot == found.slot) {
            /* When calls of two kinds share a slot, it is safe to hold them all. */
            if (entries[i].kind != found.kind)
                entries[i].kind = CALL_WORK;
            if (entries[i].handler != found.handler)
                entries[i].handler = NULL;
            return true;
        }
    }
    entries[entry_count++] = found;
    return true;
}

/* It fails unless it finds every slot, since one call without a gate could kill the process. */
bool find_entries(const struct libcuda *libcuda, handler_finder *find_handler)
{
    library = *libcuda;
    handler_for = find_handler;
    entry_count = 0;
    if (!each_function(libcuda, note_entry))
        entry_count = 0;
    return entry_count > 0;
}

/* That library would take the helper's allocations for the application's, and might act on them. */
cuda_function *unpatched(cuda_function *entry_point)
{
    const uint8_t *code = (const uint8_t *)entry_point;
    void *_Atomic *slot = entry_count && detour_bytes(code) ? slot_of(&library, code) : NULL;
    return slot ? (cuda_function *)*slot : entry_point;
}

/* This runs before every step, because a profiler puts its own functions in the same slots. */
enum rerouting reroute_entries(void)
{
    enum rerouting result = REROUTED_NONE;
    for (struct entry *entry = entries; entry < entries + entry_count; entry++) {
        void *target = *entry->slot;
        while (entry->kind != CALL_NONE && !gate_target(target)) {
            void *stub = gate_stub(target, entry);
            if (!stub)
                return REROUTING_FAILED;
            result = REROUTED_SOME;
            if (atomic_compare_exchange_strong(entry->slot, &target, stub))
                break;
        }
    }
    return result;
}

void restore_entries(void)
{
    for (struct entry *entry = entries; entry < entries + entry_count; entry++) {
        void *stub = *entry->slot;
        if (gate_target(stub))
            atomic_compare_exchange_strong(entry->slot, &stub, gate_target(stub));
    }
}
