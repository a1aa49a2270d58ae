/* Prints the sharer's line on the process's own stderr, without ever holding the process up. */
#include "core.h"

#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static _Atomic uint64_t printed_serial;
static _Atomic bool is_printing;

/* This thread blocks every signal. So a closed pipe, a file size limit or a terminal that belongs
 * to another job can only make the write fail, and a full pipe stops nobody else. */
static void *print_notice(void *unused)
{
    prctl(PR_SET_NAME, "ckpttui-notice");
    pthread_detach(pthread_self());
    char line[NOTICE_BYTES];
    memmove(line, status->notice.text, sizeof line);
    /* A real stderr is inherited. An fd that closes on exec is a file that took its number. */
    struct pollfd output = {STDERR_FILENO, POLLOUT, 0};
    if (fcntl(STDERR_FILENO, F_GETFD) == 0 && poll(&output, 1, 0) == 1 && output.revents == POLLOUT)
        (void)!write(STDERR_FILENO, line, strnlen(line, sizeof line));
    is_printing = false;
    return unused;
}

void print_any_notice(void)
{
    uint64_t serial = status->notice.serial;
    if (serial == printed_serial || atomic_exchange(&is_printing, true))
        return;
    pthread_t thread;
    bool is_new = atomic_exchange(&printed_serial, serial) != serial;
    if (!is_new || !start_thread(&thread, print_notice, NULL))
        is_printing = false;
}

void print_own_notice(const char *line)
{
    snprintf(status->notice.text, sizeof status->notice.text, "%s", line);
    status->notice.serial++;
    print_any_notice();
}

void discard_notice(void)
{
    printed_serial = status->notice.serial;
}

void notice_reset_in_child(void)
{
    printed_serial = 0;
    is_printing = false;
}
