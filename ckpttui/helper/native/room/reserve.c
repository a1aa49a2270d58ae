/* Holds the GPU memory that this process's checkpoint will need, so that no other can take it.
 *
 * libcuda does not know of a reserve, and nothing is mapped to it. So one ioctl gives it up, from
 * any thread and in any state. That comes before a checkpoint, and whenever the process lacks room.
 */
#include "../park/park.h"
#include "room.h"

#include <string.h>

#define FIRST_HANDLE 0x79000000 /* between libcuda's own and those of slices */
#define ALLOCATION_PINNED 1

struct reserve {
    ioctl_function *send;
    int fd;
    struct rm_allocation call;
    struct video_memory parameters;
};

_Atomic bool is_asking_for_room;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct reserve reserves[MAX_GPUS]; /* by ordinal. One that is not held has no `send` */
static _Atomic unsigned held_count;
/* The thread that is having libcuda show how it allocates, and what that has shown. */
static _Atomic pthread_t learning_thread;
static struct reserve learnt;

static void publish(int ordinal, uint64_t first, uint64_t second)
{
    status->reserve.held[ordinal][0] = first;
    status->reserve.held[ordinal][1] = second;
}

/* With `below`, only those that lie under that object. Returns whether there were any. */
static bool give_up(uint32_t below)
{
    bool found = false;
    pthread_mutex_lock(&mutex);
    for (int i = 0; i < MAX_GPUS; i++) {
        const struct rm_allocation *made = &reserves[i].call;
        if (!reserves[i].send || (below && below != made->root && below != made->parent))
            continue;
        publish(i, 0, 0);
        struct rm_free call = {made->root, made->parent, made->object, 0};
        reserves[i].send(reserves[i].fd, RM_FREE_REQUEST, &call);
        reserves[i].send = NULL;
        held_count--;
        found = true;
    }
    pthread_mutex_unlock(&mutex);
    return found;
}

bool give_up_reserves(void)
{
    return is_adopted_process() && give_up(0);
}

int send_beside_reserves(ioctl_function *send, int fd, unsigned long request, void *argument)
{
    struct rm_allocation *call = argument;
    if (held_count && request == RM_FREE_REQUEST && argument && is_adopted_process())
        give_up(((const struct rm_free *)argument)->object);
    if (!is_gpu_allocation(request, argument))
        return send(fd, request, argument);

    const struct reserve asked = {send, fd, *call, *call->parameters};
    if (learning_thread == pthread_self() && asked.parameters.size == LEAST_FREE && !call->rights)
        learnt = asked;
    bool had_any = held_count;
    int result = send(fd, request, call);
    if (result != 0 || call->status != STATUS_NO_MEMORY || !(give_up_reserves() || had_any))
        return result;
    *call = asked.call;
    *call->parameters = asked.parameters;
    return send(fd, request, call);
}

static int ordinal_of(const uint64_t *uuid)
{
    uint64_t found[2];
    for (int i = 0; i < MAX_GPUS && !driver.cuDeviceGetUuid_v2((uintptr_t)found, i); i++)
        if (!memcmp(found, uuid, sizeof found))
            return i;
    return -1;
}

/* These two calls need no context, and wait for none of the GPU's work. */
static bool learn_allocation(int ordinal)
{
    const int properties[8] = {ALLOCATION_PINNED, 0, LOCATION_DEVICE, ordinal};
    uint64_t handle;
    driver.cuThreadExchangeStreamCaptureMode((uintptr_t)&(int){CAPTURE_MODE_RELAXED});
    learnt.send = NULL;
    learning_thread = pthread_self();
    int result =
        unpatched(driver.cuMemCreate)((uintptr_t)&handle, LEAST_FREE, properties, (uint64_t)0);
    learning_thread = 0;
    if (result == CUDA_SUCCESS)
        unpatched(driver.cuMemRelease)(handle);
    if (result != CUDA_ERROR_OUT_OF_MEMORY && (result != CUDA_SUCCESS || !learnt.send))
        status->reserve.is_supported = false;
    return result == CUDA_SUCCESS && learnt.send;
}

/* The process gives its reserves up to ask for room, and must get none until it has that room. */
static void take(void *argument)
{
    const uint64_t *uuid = argument;
    int ordinal = ordinal_of(uuid);
    if (ordinal < 0 || status->reserve.held[ordinal][0] || !learn_allocation(ordinal))
        return;
    learnt.call.object = FIRST_HANDLE + (uint32_t)ordinal;
    learnt.call.parameters = &learnt.parameters;
    pthread_mutex_lock(&mutex);
    if (!is_asking_for_room && learnt.send(learnt.fd, RM_ALLOC_REQUEST, &learnt.call) == 0 &&
        !learnt.call.status) {
        reserves[ordinal] = learnt;
        held_count++;
        publish(ordinal, uuid[0], uuid[1]);
    }
    pthread_mutex_unlock(&mutex);
}

void reserve_between_messages(void)
{
    if (!atomic_exchange(&status->reserve.is_asked, false))
        return;
    uint64_t uuid[] = {status->reserve.wanted[0], status->reserve.wanted[1]};
    if (!uuid[0] && !uuid[1])
        give_up_reserves();
    else if (guard_watches_a_context() && guard_sees_running() && !graph_captures)
        run_on_worker(take, uuid);
}

void reserve_reset_in_child(void)
{
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    memset(reserves, 0, sizeof reserves);
    held_count = 0;
    learning_thread = 0;
}
