/* Plays libcuda's service thread beside busy callers, with the helper compiled in for the
 * sanitizers. The stand-in's libcuda, to which it is linked, kills a call that the gate misses. */
#include "service_thread.h"

#include <stdio.h>
#include <string.h>

int cuCtxSynchronize(void), cuCtxSetCurrent(void), cuMemcpyDtoH_v2(void);
int cuLaunchKernel(long, long, long, long, long, long, long, long, long, long, long);
int cuParamSetf(long, float);

static unsigned failures_left;
static _Atomic bool stop;

static int kernel_module(int fd, unsigned long request, uint32_t *call)
{
    uint64_t *parameters;
    memcpy(&parameters, call + 4, sizeof parameters);
    assert(call[10] == 0 && parameters[0] == 0);
    if (failures_left) {
        failures_left--;
        call[10] = 0x51;
        memset(parameters, 0xEE, 128);
    }
    return 0;
}

static void allocate_on_a_full_gpu(void)
{
    uint64_t parameters[16] = {[8] = MIB}, call[6] = {[1] = 0x40ULL << 32, (uintptr_t)parameters};
    failures_left = 1;
    assert(standin_ioctl(-1, 0xC030462B, call) == 0 && call[5] == 0 && !failures_left);
}

static void *make_some_calls(void *unused)
{
    for (int round = 0; round < 20; round++) {
        assert(cuCtxSetCurrent() == 0 && cuCtxSynchronize() == 0 && cuMemcpyDtoH_v2() == 0);
        assert(cuLaunchKernel(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11) == 0 && cuParamSetf(1, 0.5f) == 0);
        pause_for(MILLISECOND / 10);
    }
    return unused;
}

/* Its threads come and go, so that the gate's records of them are used again. */
static void *application(void *unused)
{
    prctl(PR_SET_NAME, "application");
    while (!stop) {
        pthread_t thread;
        assert(pthread_create(&thread, NULL, make_some_calls, NULL) == 0);
        pthread_join(thread, NULL);
    }
    return unused;
}

static void cycle(void)
{
    for (uint32_t step = LOCK; step <= UNLOCK; step++) {
        assert(exchange(ACTION, step, 60000) == 0);
        assert((status->guard.gate == PHASE_OPEN) == (step == UNLOCK));
        pause_for(2 * MILLISECOND);
    }
    assert(exchange(TOGGLE, 0, 0) == 0 && status->guard.gate == PHASE_PAUSED);
    assert(exchange(TOGGLE, 0, 0) == 0 && status->guard.gate == PHASE_OPEN);
}

int main(void)
{
    during_restore = allocate_on_a_full_gpu;
    standin_set_kernel_module(kernel_module);
    standin_init();
    assert(InitializeInjection() == 1 && status->guard.state == GUARD_OFF);
    status->options |= OPTION_TRACE;

    pthread_t threads[3];
    for (size_t i = 0; i < COUNT(threads); i++)
        assert(pthread_create(&threads[i], NULL, application, NULL) == 0);
    become_service_thread();

    for (int round = 0; round < 3; round++) {
        cycle();
        /* Calls that begin while the guard is off have to be found through /proc. */
        status->options &= ~OPTION_GUARD;
        assert(exchange(GET_STATE, 0, 0) == 0 && status->guard.state == GUARD_OFF);
        pause_for(2 * MILLISECOND);
        status->options |= OPTION_GUARD;
    }
    assert(status->trace[0].calls == 6);

    stop = true;
    for (size_t i = 0; i < COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    puts("all cycles intact");
    return 0;
}
