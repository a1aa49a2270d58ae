/* The guard: keeps a process's CUDA calls from reaching the driver while that would kill it.
 *
 * Each of libcuda's entry points calls through a writable slot. entries.c points those slots at
 * the gate, gate.c decides what happens to a call, and messages.c opens and closes the gate as
 * the service thread is told to take steps. stragglers.c covers calls that began too early to
 * pass through the gate.
 */
#ifndef CKPTTUI_GUARD_H
#define CKPTTUI_GUARD_H

#include "helper.h"

#include <sys/types.h>

/* status.py mirrors these two. */
enum guard_state {
    GUARD_ABSENT,      /* a helper from before there was a guard */
    GUARD_UNSUPPORTED, /* this libcuda has another shape, and was left untouched */
    GUARD_OFF,         /* not asked for, or it has yet to learn the driver's state */
    GUARD_ON,
};

enum phase {
    PHASE_OPEN,
    PHASE_LOCKING, /* GPU work may still be running */
    PHASE_STILL,   /* locked or checkpointed, with no step under way */
    PHASE_MOVING,  /* a checkpoint or a restore is under way */
};

enum call_kind {
    CALL_NONE,   /* as an entry point's kind: it never touches the GPU's state, and has no gate */
    CALL_LOOKUP, /* harmless while frozen, but not known to be in the middle of a step */
    CALL_QUERY,  /* asks whether work is done, or waits until it is */
    CALL_WORK,   /* everything else, known or not */
};

#define NO_DEADLINE UINT64_MAX

/* gate.c */

bool gate_start(void);
/* A function that takes a call through the gate to `target`. NULL if there are none left. */
void *gate_stub(void *target, enum call_kind kind);
/* Where that function leads, or NULL if it is no stub. */
void *gate_target(const void *function);
void gate_set(enum phase phase);
/* Waits until every call that has passed the gate has returned. False at the deadline. */
bool gate_drain(uint64_t deadline);

/* entries.c */

enum rerouting { REROUTED_NONE, REROUTED_SOME, REROUTING_FAILED };

bool find_entries(const struct libcuda *libcuda);
enum rerouting reroute_entries(void);
void restore_entries(void);

/* stragglers.c */

bool await_stragglers(const struct libcuda *libcuda, uint64_t deadline);
bool is_held_by_tracer(pid_t thread);

/* messages.c */

bool guard_start(const struct libcuda *libcuda, bool known_to_run);
ssize_t guarded_read(int fd, void *buffer, size_t bytes);
ssize_t guarded_write(int fd, const void *buffer, size_t bytes);

#endif
