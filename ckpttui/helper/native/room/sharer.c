/* Asks the sharer for room and for figures, through the status page, and waits for its answers. */
#include "../guard/signals.h"
#include "room.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define SECOND (1000 * MILLISECOND)
#define FIGURES_TIMEOUT (10 * SECOND)
#define CLAIM_TIMEOUT (10 * SECOND)
#define SHORTEST_PAUSE (MILLISECOND / 10)
#define LONGEST_PAUSE (20 * MILLISECOND)

static _Atomic bool is_expected;  /* a sharer may not have seen this process yet */
static pthread_key_t own_request; /* it is set in the thread whose request that is */
static bool has_key;

/* The kernel drops such a lock when its holder dies. Asking about one changes nothing. */
static bool is_locked_against(int fd, short kind)
{
    struct flock lock = {.l_type = kind, .l_whence = SEEK_SET};
    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* A sharer holds a lock on the status page of each process that it looks after. */
bool is_shared(void)
{
    return status->room.timeout && is_adopted_process() && is_locked_against(status_fd, F_WRLCK);
}

/* The pauses grow with the wait, so a quick answer is seen quickly and a long wait costs little. */
static void pause_in_wait(uint64_t began)
{
    uint64_t length = SHORTEST_PAUSE + (now() - began) / 32;
    gate_pause(length < LONGEST_PAUSE ? length : LONGEST_PAUSE);
}

/* A sharer holds a lock on this file too, and takes a snapshot whenever the file is opened. */
static int open_presence_file(unsigned user)
{
    char path[4096];
    const char *directory = getenv("CKPTTUI_SHARER_DIR");
    if (!directory)
        return -1;
    snprintf(path, sizeof path, "%s/ckpttui-sharer-%u.lock", directory, user);
    return open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK);
}

void expect_sharer(void)
{
    is_expected = true;
}

void await_sharer(void)
{
    if (!is_expected || !is_adopted_process())
        return;
    uint64_t began = now();
    status->room.awaits_sharer = true;
    int files[] = {open_presence_file(0), geteuid() ? open_presence_file(geteuid()) : -1};
    /* A container has none of the sharer's files, so it is told to expect one. */
    bool is_promised = getenv("CKPTTUI_AWAIT_SHARER");
    while (!is_shared() && !status->room.declined && now() < began + CLAIM_TIMEOUT &&
           (is_promised || is_locked_against(files[0], F_RDLCK) ||
            is_locked_against(files[1], F_RDLCK)))
        pause_in_wait(began);
    if (is_promised && !is_shared() && !status->room.declined)
        print_own_notice("ckpttui: no sharer has answered. This process goes on without one, and "
                         "is shared as soon as one runs.\n");
    for (size_t i = 0; i < COUNT(files); i++)
        if (files[i] >= 0)
            close(files[i]);
    status->room.awaits_sharer = is_expected = false;
}

struct gpu_terms *terms_for(const struct device *device)
{
    for (size_t i = 0; device && i < MAX_GPUS; i++) {
        struct gpu_terms *terms = &status->gpus[i];
        if (terms->uuid[0] == device->uuid[0] && terms->uuid[1] == device->uuid[1])
            return terms;
    }
    return NULL;
}

bool await_figures(void)
{
    uint64_t wanted = memory_changes + 1, began = now();
    if (status->room.figures_answered >= wanted)
        return true;
    status->room.figures_asked_at = began;
    uint64_t asked = status->room.figures_asked;
    while (asked < wanted &&
           !atomic_compare_exchange_weak(&status->room.figures_asked, &asked, wanted))
        continue;
    ring_bell();
    while (status->room.figures_answered < wanted) {
        if (!is_shared() || now() > began + FIGURES_TIMEOUT)
            return false;
        pause_in_wait(began);
    }
    return true;
}

static bool is_overdue(const struct request *request)
{
    return now() - request->began_at > status->room.timeout;
}

static void publish(const struct request *request)
{
    status->request.uuid[0] = request->device->uuid[0];
    status->request.uuid[1] = request->device->uuid[1];
    status->request.bytes = request->bytes;
    status->request.attempts = request->attempts;
    status->request.began_at = request->began_at;
    status->request.asked_at = now();
    status->request.serial++;
    status->request.kind = request->kind;
    ring_bell();
}

static void withdraw_request(void *unused)
{
    (void)unused;
    if (has_key)
        pthread_setspecific(own_request, NULL);
    status->request.kind = REQUEST_NONE;
    is_asking_for_room = false;
    ring_bell();
    if (status->guard.gate == PHASE_OPEN)
        watch_signals(false);
}

/* The page is free again when its thread ends, as one does that is cancelled in its wait. */
static void create_key(void)
{
    has_key = pthread_key_create(&own_request, withdraw_request) == 0;
}

/* A thread that has jumped out of its last request, from a signal handler, has the page still. */
static bool take_page(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, create_key);
    bool is_own = has_key && pthread_getspecific(own_request);
    if (atomic_exchange(&is_asking_for_room, true) && !is_own)
        return false;
    if (has_key)
        pthread_setspecific(own_request, &is_asking_for_room);
    return true;
}

enum answer request_room(struct request *request)
{
    request->began_at = request->began_at ? request->began_at : now();
    while (!request->attempts && !take_page()) {
        if (!is_shared())
            return NO_SHARER;
        if (is_overdue(request))
            return DENIED;
        pause_in_wait(request->began_at);
    }
    if (!request->attempts++)
        discard_notice();
    give_up_reserves();
    watch_signals(true);
    publish(request);
    for (uint64_t began = now();; pause_in_wait(began)) {
        uint64_t answer = status->room.answer;
        if (!is_shared())
            return NO_SHARER;
        if (answer >> 1 == status->request.serial)
            return answer & 1 && !is_overdue(request) ? GRANTED : DENIED;
        if (is_overdue(request))
            return DENIED;
        print_any_notice();
    }
}

void end_request(struct request *request)
{
    if (!request->attempts)
        return;
    request->attempts = 0;
    withdraw_request(NULL);
}

void sharer_reset_in_child(void)
{
    is_expected = is_asking_for_room = false;
}
