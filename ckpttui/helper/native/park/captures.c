/* Counts the graph captures that are under way. */
#include "park.h"

/* A synchronisation would spoil a capture, and the driver may make one for the helper's calls. */
_Atomic int graph_captures;

int on_begin_capture(const struct call *call)
{
    gate_enter(call);
    int result = make_call(call);
    graph_captures += result == CUDA_SUCCESS;
    gate_leave_after_work(call);
    return result;
}

/* A capture also ends when this call reports that it was spoilt. */
int on_end_capture(const struct call *call)
{
    gate_enter(call);
    int result = make_call(call), count = graph_captures;
    while (count && !atomic_compare_exchange_weak(&graph_captures, &count, count - 1))
        continue;
    gate_leave_after_work(call);
    return result;
}
