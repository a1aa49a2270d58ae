/* Decides which allocations are made as slices, and watches the CUDA calls that hand memory to
 * another process or device. Such memory is made whole first, and is never parked afterwards. */
#include "park.h"

#include <link.h>
#include <stdio.h>
#include <string.h>

#define WAIT_FOR_TRIAL (1000 * MILLISECOND)
#define WAIT_FOR_JOINING (30000 * MILLISECOND)
#define MOST_TRIAL_ATTEMPTS 4
#define CONTEXT_SYNC_MEMOPS 0x80

/* These reach CUDA's memory through libcuda's private tables, where no call of theirs is seen. */
static const char *const private_users[] = {"/libnvcuvid.", "/libnvidia-encode.", "/libnvoptix.",
                                            "/libnvidia-opticalflow."};

/* A process that has shared some memory is likely to share more. */
static _Atomic bool has_shared;

static int is_private_user(struct dl_phdr_info *library, size_t size, void *unused)
{
    (void)size, (void)unused;
    for (size_t i = 0; i < COUNT(private_users); i++)
        if (strstr(library->dlpi_name, private_users[i]))
            return true;
    return false;
}

bool wants_slices(uint64_t bytes)
{
    return slices_work() && bytes > 2 * gpu_slice_bytes() && !has_shared &&
           !dl_iterate_phdr(is_private_user, NULL);
}

/* Runs the task with every other call held and no capture under way. Call it outside the gate. */
static struct problem run_alone(const struct call *call, void (*task)(void *), void *argument,
                                uint64_t deadline)
{
    while (true) {
        if (guard_hold_other_calls(deadline)) {
            bool is_capturing = graph_captures;
            struct problem found =
                is_capturing ? (struct problem){0} : run_on_worker(task, argument);
            guard_release_other_calls();
            if (!is_capturing)
                return found;
        }
        if (now() > deadline)
            return (struct problem){PARK_NOT_NOW, "its other work did not come to a pause"};
        uint64_t began = now();
        gate_enter(call); /* the time that it is frozen or parked does not count */
        gate_leave();
        deadline += now() - began;
        gate_pause(MILLISECOND);
    }
}

static void make_trials(void *uuid)
{
    if (enter_context(uuid) && gpu_await_idle(now() + WAIT_FOR_TRIAL))
        pass_trials();
}

/* The trials are made this early since slices depend on them, and since they need room. */
bool make_due_trials(const struct call *call, uint64_t bytes)
{
    static _Atomic unsigned attempts;
    uint8_t uuid[16];
    if (bytes < SMALLEST_PARKED || !status->copy.may_park || !status->park.is_supported ||
        !is_trial_due() || graph_captures || attempts >= MOST_TRIAL_ATTEMPTS ||
        !is_adopted_process())
        return false;
    gate_enter(call);
    bool is_known = gpu_of_this_thread(uuid);
    gate_leave();
    if (is_known) {
        attempts++;
        if (run_alone(call, make_trials, uuid, now() + WAIT_FOR_TRIAL).result == PARK_IMPOSSIBLE)
            attempts = MOST_TRIAL_ATTEMPTS;
    }
    return is_known;
}

int make_sliced(const struct call *call, uint64_t bytes, bool gives_handle)
{
    uint8_t uuid[16];
    if (!wants_slices(bytes) || !gpu_of_this_thread(uuid) || !gpu_is_last_entered(uuid))
        return make_call(call);
    begin_slicing(bytes, gpu_slice_bytes());
    int result = make_call(call);
    end_slicing(gives_handle && result == CUDA_SUCCESS ? *(uint64_t *)call->arguments[0] : 0);
    return result;
}

/* The memory that a call hands over: some addresses, a handle, or else all. */
struct export {
    uint64_t address, bytes, handle;
    struct allocation *sliced; /* one that is still to be made whole */
};

static bool is_named_by(const struct export *export, const struct allocation *allocation)
{
    const struct mapping *mappings[] = {&allocation->mapping, &allocation->second_mapping};
    if (export->handle || !export->bytes)
        return !export->handle || export->handle == allocation->applications_handle;
    for (size_t i = 0; i < COUNT(mappings); i++)
        if (export->address < mappings[i]->base + mappings[i]->length &&
            mappings[i]->base < export->address + export->bytes)
            return true;
    return false;
}

/* A peer can map slices, so a call that names no memory does not fail for one that cannot move. */
static void find_sliced(struct allocation *allocation, void *argument)
{
    struct export *export = argument;
    bool is_needed = export->bytes || export->handle || is_parkable(allocation->slices);
    if (allocation->slice_count > 1 && is_named_by(export, allocation) && is_needed)
        export->sliced = allocation;
}

static bool names_sliced(struct export *export)
{
    export->sliced = NULL;
    if (status->copy.sliced_bytes)
        each_allocation(find_sliced, export);
    return export->sliced;
}

static void join_exported(void *argument)
{
    bool done = enter_context(NULL) && gpu_await_idle(now() + WAIT_FOR_JOINING) &&
                gpu_load_kernels();
    while (done && names_sliced(argument))
        done = make_whole(((struct export *)argument)->sliced);
}

static void mark_exported(struct allocation *allocation, void *export)
{
    if (is_named_by(export, allocation))
        allocation->is_left_alone = allocation->is_exported = true;
}

/* Returns inside the gate, unless it fails. A sliced allocation's handle is too small to hand on.
 */
static bool enter_with_whole(const struct call *call, struct export *export)
{
    has_shared = true;
    for (gate_enter(call); is_adopted_process() && names_sliced(export); gate_enter(call)) {
        gate_leave();
        struct problem found = run_alone(call, join_exported, export, now() + WAIT_FOR_JOINING);
        if (found.result != PARK_DONE) {
            char line[NOTICE_BYTES];
            snprintf(line, sizeof line, "ckpttui: %s needs an allocation in one piece, but %s\n",
                     call->name, found.text);
            print_own_notice(line);
            return false;
        }
    }
    return true;
}

/* An export by handle names the allocation in an ioctl, which is what leaves it alone. */
static int hand_over(const struct call *call, struct export export)
{
    if (!enter_with_whole(call, &export))
        return CUDA_ERROR_OUT_OF_MEMORY;
    int result = make_call(call);
    if (result == CUDA_SUCCESS && export.bytes)
        each_allocation(mark_exported, &export);
    else if (result == CUDA_SUCCESS && export.handle)
        status->copy.has_exported_handle = true;
    else if (result == CUDA_SUCCESS)
        status->park.has_exported = true;
    gate_leave_after_work(call);
    return result;
}

static int pass_on(const struct call *call)
{
    gate_enter(call);
    int result = make_call(call);
    gate_leave_after_work(call);
    return result;
}

static int on_export_of_all(const struct call *call)
{
    return hand_over(call, (struct export){0});
}

/* cuIpcGetMemHandle(handle, address) */
static int on_export_of_address(const struct call *call)
{
    return hand_over(call, (struct export){.address = call->arguments[1], .bytes = 1});
}

/* cuMemGetHandleForAddressRange(handle, address, bytes, kind, flags) */
static int on_export_of_range(const struct call *call)
{
    const uint64_t *with = call->arguments;
    return hand_over(call, (struct export){.address = with[1], .bytes = with[2] ? with[2] : 1});
}

/* cuMemExportToShareableHandle(shareable, handle, kind, flags) */
static int on_export_of_handle(const struct call *call)
{
    return hand_over(call, (struct export){.handle = call->arguments[1]});
}

/* cuPointerSetAttribute(value, attribute, address). GPUDirect begins with this. */
static int on_set_attribute(const struct call *call)
{
    return hand_over(call, (struct export){.address = call->arguments[2], .bytes = 1});
}

/* cuCtxSetFlags(flags) does for all memory what cuPointerSetAttribute does for one allocation. */
static int on_set_flags(const struct call *call)
{
    return call->arguments[0] & CONTEXT_SYNC_MEMOPS ? on_export_of_all(call) : pass_on(call);
}

/* cuDevicePrimaryCtxSetFlags(device, flags) */
static int on_set_primary_flags(const struct call *call)
{
    return call->arguments[1] & CONTEXT_SYNC_MEMOPS ? on_export_of_all(call) : pass_on(call);
}

static int on_get_private_table(const struct call *call)
{
    bool matters = status->copy.sliced_bytes && dl_iterate_phdr(is_private_user, NULL);
    return matters ? on_export_of_all(call) : pass_on(call);
}

/* The names are exact, since a later version may have more arguments than a handler passes on. */
const struct named_handler park_handlers[] = {
    {"cuIpcGetMemHandle", on_export_of_address},
    {"cuMemExportToShareableHandle", on_export_of_handle},
    {"cuMemGetHandleForAddressRange", on_export_of_range},
    {"cuPointerSetAttribute", on_set_attribute},

    {"cuCtxEnablePeerAccess", on_export_of_all},
    {"cuCtxSetFlags", on_set_flags},
    {"cuDevicePrimaryCtxSetFlags_v2", on_set_primary_flags},
    {"cuGetExportTable", on_get_private_table},
    {"cuMemPoolExportPointer", on_export_of_all},
    {"cuMemPoolExportToShareableHandle", on_export_of_all},
    {"cuMulticastAddDevice", on_export_of_all},

    {"cuStreamBeginCapture", on_begin_capture},
    {"cuStreamBeginCapture_ptsz", on_begin_capture},
    {"cuStreamBeginCapture_v2", on_begin_capture},
    {"cuStreamBeginCapture_v2_ptsz", on_begin_capture},
    {"cuStreamBeginCaptureToGraph", on_begin_capture},
    {"cuStreamBeginCaptureToGraph_ptsz", on_begin_capture},
    {"cuStreamBeginRecaptureToGraph", on_begin_capture},
    {"cuStreamBeginRecaptureToGraph_ptsz", on_begin_capture},
    {"cuStreamEndCapture", on_end_capture},
    {"cuStreamEndCapture_ptsz", on_end_capture},
    {NULL, NULL},
};
