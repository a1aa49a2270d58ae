/* Notices when a process that is away, or waits for room, is told to end or is interrupted.
 *
 * For that time, a forwarder stands in for the application's handlers of SIGINT and SIGTERM. It
 * keeps their flags and masks. No other signal is touched, and neither is one that has no handler.
 */
#include "signals.h"

#include <errno.h>
#include <signal.h>
#include <string.h>

#define ENDING_TIME (60000 * MILLISECOND) /* a process that lives longer was not ending */

/* The kernel passes all three arguments to every handler, so one type serves both kinds. */
typedef void signal_handler(int number, siginfo_t *details, void *context);

static const int watched[] = {SIGINT, SIGTERM};
static _Atomic uint64_t terminated_at;
static atomic_flag is_changing = ATOMIC_FLAG_INIT;

/* The application may keep a forwarder's address, so each has one handler for good. */
static signal_handler *_Atomic handlers[8];

static void note_signal(int number)
{
    int error = errno;
    status->interrupt.signalled_at = now();
    if (number == SIGTERM)
        terminated_at = now();
    ring_bell();
    errno = error;
}

#define FORWARDER(index)                                                        \
    static void forward_##index(int number, siginfo_t *details, void *context) \
    {                                                                           \
        note_signal(number);                                                    \
        handlers[index](number, details, context);                              \
    }
FORWARDER(0) FORWARDER(1) FORWARDER(2) FORWARDER(3)
FORWARDER(4) FORWARDER(5) FORWARDER(6) FORWARDER(7)

static signal_handler *const forwarders[COUNT(handlers)] = {
    forward_0, forward_1, forward_2, forward_3, forward_4, forward_5, forward_6, forward_7,
};

static signal_handler *handler_behind(signal_handler *installed)
{
    for (size_t i = 0; i < COUNT(forwarders); i++)
        if (installed == forwarders[i])
            return handlers[i];
    return installed;
}

static signal_handler *forwarder_to(signal_handler *installed)
{
    signal_handler *handler = handler_behind(installed);
    for (size_t i = 0; i < COUNT(forwarders); i++) {
        if (!handlers[i])
            handlers[i] = handler;
        if (handlers[i] == handler)
            return forwarders[i];
    }
    return installed;
}

static void replace_handler(int number, signal_handler *(*choose)(signal_handler *))
{
    struct sigaction seen, wanted, replaced;
    if (sigaction(number, NULL, &seen) || seen.sa_handler == SIG_DFL || seen.sa_handler == SIG_IGN)
        return;
    memmove(&wanted, &seen, sizeof wanted);
    wanted.sa_sigaction = choose(seen.sa_sigaction);
    /* If the application has set another handler in between, that one is put back. */
    if (wanted.sa_sigaction != seen.sa_sigaction && sigaction(number, &wanted, &replaced) == 0 &&
        replaced.sa_sigaction != seen.sa_sigaction)
        sigaction(number, &replaced, NULL);
}

void watch_signals(bool on)
{
    if (atomic_flag_test_and_set(&is_changing))
        return;
    int error = errno;
    for (size_t i = 0; i < COUNT(watched); i++)
        replace_handler(watched[i], on ? forwarder_to : handler_behind);
    errno = error;
    atomic_flag_clear(&is_changing);
}

bool is_ending(void)
{
    uint64_t at = terminated_at;
    return at && now() < at + ENDING_TIME;
}

bool is_given_up(uint64_t held_since)
{
    uint64_t at = status->interrupt.signalled_at;
    return at && status->interrupt.given_up_at >= at && (held_since < at || is_ending());
}

/* Each is the start of some names. These calls return nothing but a result, and what they give
 * back goes with the process anyway. */
static const char *const releases[] = {
    "cuArrayDestroy", "cuCtxDestroy", "cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset",
    "cuEventDestroy", "cuGraphDestroy", "cuGraphExecDestroy", "cuLibraryUnload",
    "cuMemAddressFree", "cuMemFree", "cuMemHostUnregister", "cuMemPoolDestroy", "cuMemPoolTrimTo",
    "cuMemRelease", "cuMemUnmap", "cuModuleUnload", "cuStreamDestroy", "cuTexObjectDestroy",
};

bool only_releases(const char *name)
{
    for (size_t i = 0; i < COUNT(releases); i++)
        if (strncmp(name, releases[i], strlen(releases[i])) == 0)
            return true;
    return false;
}
