/* Takes and gives up the reserve while a thread allocates, with the helper compiled in for the
 * sanitizers. */
#include "parkable_gpu.h"

#include "room/room.h"

#include <sys/wait.h>

#define CYCLES 200

static _Atomic bool stop;

static void ask_for(const uint64_t *gpu_uuid)
{
    status->reserve.wanted[0] = gpu_uuid[0];
    status->reserve.wanted[1] = gpu_uuid[1];
    status->reserve.is_asked = true;
    assert(exchange(GET_STATE, 0, 0) == 0 && !status->reserve.is_asked);
}

static bool is_held(void)
{
    return status->reserve.held[0][0] == uuid[0] && status->reserve.held[0][1] == uuid[1];
}

static void *allocate_and_free(void *bytes)
{
    prctl(PR_SET_NAME, "application"); /* it has inherited the service thread's name */
    do {
        assert(cuMemAlloc_v2(&data, (uintptr_t)bytes) == CUDA_SUCCESS);
        assert(cuMemFree_v2(data) == CUDA_SUCCESS);
    } while (!stop);
    return NULL;
}

static void fork_a_child(void)
{
    int outcome;
    pid_t child = fork();
    if (!child)
        _exit(is_held() || give_up_reserves());
    assert(waitpid(child, &outcome, 0) == child && outcome == 0 && is_held());
}

static void nothing(void) {}

static void it_goes_to_the_checkpoint(int64_t all)
{
    during_restore = nothing;
    assert(exchange(ACTION, LOCK, MINUTE_MS) == 0 && is_held());
    assert(exchange(ACTION, CHECKPOINT, 0) == 0 && !is_held() && free_bytes == all);
    ask_for(uuid); /* a call would kill it now */
    assert(exchange(ACTION, RESTORE, 0) == 0);
    ask_for(uuid); /* and here it would never return */
    assert(exchange(ACTION, UNLOCK, 0) == 0 && !is_held());
}

static void a_parked_process_can_take_one(void)
{
    assert(cuMemAlloc_v2(&data, BLOCK) == CUDA_SUCCESS);
    write_data();
    assert(park(TOTAL) == PARK_DONE);
    ask_for(uuid);
    assert(is_held() && status->guard.gate == PHASE_PARKED);
    assert(run(COMMAND_UNPARK, 0) == PARK_DONE && is_held());
    check_data();
}

int main(void)
{
    pthread_t thread;
    start_gpu();
    assert(cuDevicePrimaryCtxRetain(&(uint64_t){0}, 0) == CUDA_SUCCESS);
    become_service_thread();
    const int64_t all = free_bytes;

    ask_for((uint64_t[]){1, 2});
    assert(free_bytes == all);
    ask_for(uuid);
    ask_for(uuid);
    assert(is_held() && free_bytes == all - (int64_t)LEAST_FREE && !status->park.parkable_bytes);
    fork_a_child();
    it_goes_to_the_checkpoint(all);

    assert(pthread_create(&thread, NULL, allocate_and_free, (void *)BLOCK) == 0);
    for (int i = 0; i < CYCLES; i++) {
        ask_for(i % 2 ? uuid : (uint64_t[2]){0});
        assert(is_held() == i % 2);
    }
    stop = true;
    assert(pthread_join(thread, NULL) == 0);

    assert(pthread_create(&thread, NULL, allocate_and_free, (void *)all) == 0);
    assert(pthread_join(thread, NULL) == 0 && !is_held() && free_bytes == all);

    a_parked_process_can_take_one();

    ask_for((uint64_t[2]){0});
    free_bytes = LEAST_FREE - PAGE_BYTES;
    ask_for(uuid);
    assert(!is_held() && status->reserve.is_supported);
    puts("all cycles intact");
}
