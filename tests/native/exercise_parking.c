/* Parks a process whose threads allocate and free under a sharer, with the helper compiled in for
 * the sanitizers. */
#include "parkable_gpu.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/wait.h>

/* The sharer. It denies every third request, and grants the others with a small allowance. */

static _Atomic bool stop_sharing, stop_working;
static _Atomic unsigned grants, denials;

static void *sharer(void *unused)
{
    char path[64];
    while (!status->room.awaits_sharer)
        pause_for(MILLISECOND);
    snprintf(path, sizeof path, "/proc/self/fd/%d", status_fd);
    int page = open(path, O_RDONLY);
    status->gpus[0].uuid[0] = uuid[0];
    status->gpus[0].uuid[1] = uuid[1];
    status->gpus[0].keep_free = LEAST_FREE;
    status->gpus[0].obtainable = TOTAL / 2;
    status->room.max_memory = TOTAL;
    status->copy.may_park = status->copy.may_slice = true;
    status->room.timeout = MINUTE_MS * MILLISECOND;
    assert(fcntl(page, F_OFD_SETLK, &(struct flock){.l_type = F_RDLCK}) == 0);
    for (uint64_t answered = 0; !stop_sharing; pause_for(MILLISECOND / 2)) {
        status->room.figures_answered = status->room.figures_asked;
        if (!status->request.kind || status->request.serial == answered)
            continue;
        bool is_granted = (answered = status->request.serial) % 3;
        *(is_granted ? &grants : &denials) += 1;
        status->room.allowance = is_granted * 3 * BLOCK;
        status->room.answer = answered << 1 | is_granted;
    }
    status->room.timeout = 0;
    close(page);
    return unused;
}

static void announce_sharer(const char *directory)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/ckpttui-sharer-%u.lock", directory, geteuid());
    int file = open(path, O_WRONLY | O_CREAT, 0600);
    assert(fcntl(file, F_OFD_SETLK, &(struct flock){.l_type = F_WRLCK}) == 0);
    setenv("CKPTTUI_SHARER_DIR", directory, true);
}

/* The application. */

static _Atomic unsigned blocks_checked;
static _Atomic bool has_kept_block;

static void allocate(unsigned way, size_t bytes)
{
    static const int on_device[] = {1, 0, 1, 0};
    for (int result = 1; result; assert(!result || result == CUDA_ERROR_OUT_OF_MEMORY))
        result = way % 3 == 0   ? cuMemAlloc_v2(&data, bytes)
                 : way % 3 == 1 ? cuMemCreate(&data, bytes, on_device, 0)
                                : cuMemAllocAsync(&data, bytes, NULL);
    assert(cuLaunchHostFunc(write_data) == 0);
}

static void *allocate_and_free(void *first_way)
{
    for (unsigned way = (uintptr_t)first_way; !stop_working; way++) {
        allocate(way, way % 2 ? BLOCK : 3 * BLOCK); /* the larger is made as slices */
        pause_for(5 * MILLISECOND);
        assert(cuLaunchHostFunc(check_data) == 0 && cuMemFree_v2(data) == 0);
        blocks_checked++;
    }
    return NULL;
}

/* So there is always something to park. */
static void *keep_one_block(void *unused)
{
    allocate(0, BLOCK);
    for (has_kept_block = true; !stop_working; pause_for(5 * MILLISECOND))
        assert(cuLaunchHostFunc(check_data) == 0 && cuLaunchHostFunc(write_data) == 0);
    return unused;
}

static void *ask_about_the_device(void *unused)
{
    for (; !stop_working; pause_for(MILLISECOND)) {
        uint64_t free, total, identity[2];
        char name[32];
        int value;
        assert(cuMemGetInfo_v2(&free, &total) == 0 && total == TOTAL);
        assert(cuDeviceTotalMem_v2(&total, 0) == 0 && total == TOTAL);
        assert(cuDeviceGetAttribute(&value, 16, 0) == 0 && value == 1016);
        assert(cuDeviceGetName(name, sizeof name, 0) == 0 && !strcmp(name, "Simulated GPU"));
        assert(cuDeviceGetUuid_v2(identity, 0) == 0 && !memcmp(identity, uuid, sizeof uuid));
    }
    return unused;
}

/* ckpttui's part. */

static void let_it_work(void)
{
    for (unsigned enough = blocks_checked + 3; blocks_checked < enough;)
        pause_for(MILLISECOND);
}

static void fork_a_child(void)
{
    int outcome;
    assert(status->park.copy_bytes);
    pid_t child = fork();
    if (!child) {
        for (size_t i = 0; i < pinned_count; i++)
            assert(msync(pinned[i], PAGE_BYTES, MS_ASYNC) != 0 && errno == ENOMEM);
        assert(!status->park.copy_bytes && !status->park.parked_bytes);
        _exit(0);
    }
    assert(waitpid(child, &outcome, 0) == child && outcome == 0);
}

static void park_in_two_steps(void)
{
    if (park(1) != PARK_DONE)
        fprintf(stderr, "%s\n", status->park_problem);
    assert(status->park.result == PARK_DONE);
    assert(status->park.parked_bytes && status->park.parked_bytes <= 3 * BLOCK);
    assert(exchange(ACTION, LOCK, MINUTE_MS) == 0 && !pinned_count);
    assert(exchange(ACTION, UNLOCK, 0) == 0 && status->guard.gate == PHASE_PARKED);
    assert(!status->park.parkable_bytes || run(COMMAND_PARK, TOTAL) == PARK_DONE);
    assert(!status->park.parkable_bytes);
    fork_a_child();
}

static void come_back_with_trouble(void)
{
    int64_t taken = atomic_exchange(&free_bytes, 0);
    assert(run(COMMAND_UNPARK, 0) == PARK_NO_ROOM);
    assert(run(COMMAND_UNPARK, MILLISECOND) == PARK_NO_ROOM);
    free_bytes += taken;
    maps_to_fail = 1;
    assert(run(COMMAND_UNPARK, 0) == PARK_NOT_NOW && status->park.parked_bytes);
    assert(run(COMMAND_DROP_COPY, 0) == PARK_DONE && status->park.copy_bytes);
}

static void cycle(int round)
{
    let_it_work();
    park_in_two_steps();
    if (round % 2)
        come_back_with_trouble();
    assert(run(COMMAND_UNPARK, round * MILLISECOND) == PARK_DONE && !status->park.parked_bytes);
    fork_a_child();
    let_it_work();
    assert(park(0) == PARK_DONE && !status->park.parked_bytes);
    if (round % 3 == 1) {
        assert(exchange(ACTION, LOCK, MINUTE_MS) == 0 && !status->park.copy_bytes && !pinned_count);
        pause_for(5 * MILLISECOND);
        assert(exchange(ACTION, UNLOCK, 0) == 0);
    }
}

int main(int count, char **arguments)
{
    assert(count == 2); /* a directory for the sharer's file */
    announce_sharer(arguments[1]);
    start_gpu();

    void *(*const work[])(void *) = {keep_one_block,    allocate_and_free,    allocate_and_free,
                                     allocate_and_free, ask_about_the_device, ask_about_the_device};
    pthread_t sharing, threads[COUNT(work)];
    assert(pthread_create(&sharing, NULL, sharer, NULL) == 0);
    assert(cuDevicePrimaryCtxRetain(&(uint64_t){0}, 0) == 0 && grants == 1);
    assert(pthread_create(&threads[0], NULL, work[0], NULL) == 0);
    while (!has_kept_block) /* the trial's scratch memory is parkable too, for a moment */
        pause_for(MILLISECOND);
    for (size_t i = 1; i < COUNT(work); i++)
        assert(pthread_create(&threads[i], NULL, work[i], (void *)i) == 0);
    become_service_thread();

    for (int round = 0; round < 5; round++)
        cycle(round);
    assert(denials && status->park.is_proven);

    stop_sharing = true; /* calls that wait for room then get the driver's answer */
    pthread_join(sharing, NULL);
    let_it_work();
    stop_working = true;
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    puts("all cycles intact");
    return 0;
}
