/* Waits for the next sharer when the last one has gone without letting the process go.
 *
 * Programs compare two readings of the free memory, so one must not be the sharer's figure and the
 * other the driver's, only because the sharer was restarted between them.
 */
#include "room.h"

#define LONGEST_RESTART (10000 * MILLISECOND)

static _Atomic uint64_t missed_since;

bool await_restart(void)
{
    while (status->room.timeout && is_adopted_process()) {
        if (is_shared()) {
            missed_since = 0;
            return true;
        }
        atomic_compare_exchange_strong(&missed_since, &(uint64_t){0}, now());
        uint64_t since = missed_since, waited = since ? now() - since : 0;
        if (waited > LONGEST_RESTART || waited > status->room.timeout)
            break;
        gate_pause(10 * MILLISECOND);
    }
    return false;
}

void restart_reset_in_child(void)
{
    missed_since = 0;
}
