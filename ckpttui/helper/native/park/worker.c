/* Runs the tasks that make CUDA calls, one at a time, on a thread of the helper's own.
 *
 * The service thread is the driver's, and an application's thread has a context of its own. The
 * worker stays once it has started: at a limit on threads, a parked process could not get another.
 */
#include "park.h"

#include <errno.h>
#include <semaphore.h>
#include <sys/prctl.h>

static pthread_mutex_t one_task = PTHREAD_MUTEX_INITIALIZER;
static sem_t task_given, task_done;
static bool has_started;
static void (*task)(void *);
static void *task_argument;

static _Atomic enum { UNTRIED, PASSED, FAILED } trial_of_slices;

static void await(sem_t *semaphore)
{
    while (sem_wait(semaphore) != 0 && errno == EINTR)
        continue;
}

static void *run_tasks(void *unused)
{
    become_helper_thread();
    prctl(PR_SET_NAME, "ckpttui-park");
    for (;; sem_post(&task_done)) {
        await(&task_given);
        gate_admit_this_thread();
        task(task_argument);
        host_copy_publish();
        gpu_leave();
        gate_leave();
    }
    return unused;
}

static bool start_worker(void)
{
    pthread_t thread;
    return sem_init(&task_given, 0, 0) == 0 && sem_init(&task_done, 0, 0) == 0 &&
           start_thread(&thread, run_tasks, NULL) && pthread_detach(thread) == 0;
}

struct problem run_on_worker(void (*work)(void *), void *argument)
{
    int cancellation;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    pthread_mutex_lock(&one_task);
    problem = (struct problem){PARK_DONE, ""};
    task = work;
    task_argument = argument;
    if (!status->park.is_supported) {
        fail(PARK_IMPOSSIBLE, "its libcuda lacks a function that parking needs");
    } else if (!(has_started = has_started || start_worker())) {
        fail(PARK_NOT_NOW, "it cannot start another thread");
    } else {
        sem_post(&task_given);
        await(&task_done);
    }
    struct problem found = problem;
    pthread_mutex_unlock(&one_task);
    pthread_setcancelstate(cancellation, NULL);
    return found;
}

bool has_pages(const struct slice *slice)
{
    return slice->allocation->pages;
}

bool discard_pages_where(bool (*is_wanted)(const struct slice *))
{
    struct slice_list list;
    bool done = list_slices(is_wanted, &list);
    for (size_t i = 0; i < list.count; i++)
        discard_pages(list.items[i]->allocation);
    end_listing();
    return done;
}

/* The pins and the key of the digests go with a context. */
bool enter_context(const uint8_t *uuid)
{
    bool is_new = false, entered = gpu_enter(uuid, &is_new);
    if (is_new && status->park.parked_bytes)
        return fail(PARK_IMPOSSIBLE, "its context has been destroyed");
    if (is_new) {
        host_copy_unpin(false);
        if (!discard_pages_where(has_pages))
            return false;
        host_copy_shrink(0, false);
    }
    return entered;
}

bool is_trial_due(void)
{
    return !status->park.is_proven || (status->copy.may_slice && trial_of_slices == UNTRIED);
}

bool pass_trials(void)
{
    if (!gpu_load_kernels() ||
        !(status->park.is_proven = status->park.is_proven || prove_round_trip(false)))
        return false;
    /* A park can do without slices, so a failure of theirs is no problem of the task's. In a switch,
     * the side that comes in leaves only LEAST_FREE, so the trial has to make do with that. */
    if (is_trial_due()) {
        bool passed = prove_round_trip(true);
        trial_of_slices = passed ? PASSED : problem.result == PARK_IMPOSSIBLE ? FAILED : UNTRIED;
        problem.result = PARK_DONE;
    }
    return true;
}

bool slices_work(void)
{
    return status->copy.may_slice && trial_of_slices == PASSED;
}

void worker_reset_in_child(void)
{
    one_task = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    has_started = false;
    trial_of_slices = UNTRIED;
}
