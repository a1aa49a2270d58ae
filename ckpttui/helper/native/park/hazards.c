/* Watches the CUDA calls after which a park could do harm. */
#include "park.h"

#include <string.h>

/* A synchronisation would spoil a capture, and the driver may make one for the helper's calls. */
_Atomic int graph_captures;

static int pass_on(const struct call *call)
{
    gate_enter(call);
    return make_call(call);
}

/* Another process or device may use the memory from now on, with no ioctl that shows it. */
static int on_export(const struct call *call)
{
    int result = pass_on(call);
    if (result == CUDA_SUCCESS)
        status->park.has_exported = true;
    gate_leave_after_work(call);
    return result;
}

static int on_begin_capture(const struct call *call)
{
    int result = pass_on(call);
    graph_captures += result == CUDA_SUCCESS;
    gate_leave_after_work(call);
    return result;
}

/* A capture also ends when this call reports that it was spoilt. */
static int on_end_capture(const struct call *call)
{
    int result = pass_on(call), count = graph_captures;
    while (count && !atomic_compare_exchange_weak(&graph_captures, &count, count - 1))
        continue;
    gate_leave_after_work(call);
    return result;
}

/* The names are exact, since a later version may have more arguments than a handler passes on. */
const struct named_handler park_handlers[] = {
    {"cuCtxEnablePeerAccess", on_export},
    {"cuIpcGetMemHandle", on_export},
    {"cuMemExportToShareableHandle", on_export},
    {"cuMemGetHandleForAddressRange", on_export},
    {"cuMemPoolExportPointer", on_export},
    {"cuMemPoolExportToShareableHandle", on_export},
    {"cuMulticastAddDevice", on_export},
    {"cuPointerSetAttribute", on_export}, /* GPUDirect begins with this */

    {"cuStreamBeginCapture", on_begin_capture},
    {"cuStreamBeginCapture_ptsz", on_begin_capture},
    {"cuStreamBeginCapture_v2", on_begin_capture},
    {"cuStreamBeginCapture_v2_ptsz", on_begin_capture},
    {"cuStreamBeginCaptureToGraph", on_begin_capture},
    {"cuStreamBeginCaptureToGraph_ptsz", on_begin_capture},
    {"cuStreamEndCapture", on_end_capture},
    {"cuStreamEndCapture_ptsz", on_end_capture},
    {NULL, NULL},
};
