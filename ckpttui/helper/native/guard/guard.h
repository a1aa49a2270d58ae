/* The guard keeps a process's CUDA calls from reaching the driver while that would kill it.
 *
 * Each of libcuda's entry points calls through a writable slot. entries.c points those slots at
 * the gate, gate.c decides what happens to a call, and messages.c opens and closes the gate as
 * the service thread is told to take steps. ungated_calls.c waits for calls that began before
 * their slot led to the gate.
 */
#ifndef CKPTTUI_GUARD_H
#define CKPTTUI_GUARD_H

#include "../core/core.h"

#include <sys/types.h>

enum call_kind {
    CALL_NONE,   /* as an entry point's kind: it never touches the GPU's state, and has no gate */
    CALL_LOOKUP, /* it is harmless while frozen, but may not be in the middle of a step */
    CALL_QUERY,  /* it asks whether work is done, or waits until it is */
    CALL_WORK,   /* everything else, known or not */
};

#define NO_DEADLINE UINT64_MAX
#define CUDA_SUCCESS 0
#define CUDA_ERROR_OUT_OF_MEMORY 2
#define CAPTURE_MODE_RELAXED 2
/* A checkpoint needs 26 MiB free on the GPU, and memory is taken in pages of 2 MiB. */
#define LEAST_FREE (28 * MIB)

/* A call to an entry point that has at most six arguments, none of them floating-point. */
struct call {
    const char *name;
    struct entry *entry;
    void *target;
    uint64_t arguments[6];
};

/* It takes a call in place of the gate, and goes through the gate itself as often as it needs. */
typedef int call_handler(const struct call *call);
typedef call_handler *handler_finder(const char *name);

/* A list of these ends with an empty one. */
struct named_handler {
    const char *name;
    call_handler *handler;
};

/* One of libcuda's slots. If several entry points share it, it has the name of one of them. */
struct entry {
    void *_Atomic *slot;
    const char *name;
    enum call_kind kind;
    call_handler *handler;
    _Atomic uint64_t name_index; /* in the status page, or 0 until it has been called */
};

/* ungated_calls.c */

bool await_ungated_calls(const struct libcuda *libcuda, uint64_t deadline);

/* gate.c */

bool gate_start(void);
void gate_reset_in_child(void);
/* A function that takes a call through the gate to `target`. NULL if there are none left. */
void *gate_stub(void *target, struct entry *entry);
/* Where that function leads, or NULL if it is no stub. */
void *gate_target(const void *function);
void gate_set(enum phase phase);
/* Waits until every call that has passed the gate has returned. False at the deadline. */
bool gate_drain(uint64_t deadline);
/* Whether the thread is waiting in the helper, outside the driver. */
bool gate_holds(pid_t thread);

/* A handler uses these. It may call the driver only between entering and leaving. */
void gate_enter(const struct call *call);
/* For a call that touches no GPU memory. False if the driver cannot answer it now. */
bool gate_enter_to_read(void);
int make_call(const struct call *call);
void gate_leave(void);
void gate_leave_after_work(const struct call *call);
void gate_pause(uint64_t nanoseconds);
/* Every call that this thread makes from now on passes, and is no work. */
void gate_admit_this_thread(void);

/* entries.c */

enum rerouting { REROUTED_NONE, REROUTED_SOME, REROUTING_FAILED };

bool find_entries(const struct libcuda *libcuda, handler_finder *find_handler);
/* The entry point or, if another library has overwritten its start, what it would have called. */
cuda_function *unpatched(cuda_function *entry_point);
enum rerouting reroute_entries(void);
void restore_entries(void);

/* messages.c. Unless a comment says otherwise, only the service thread calls these. */

/* Each of these returns false if the step must not be taken. */
struct step_hooks {
    bool (*before_lock)(void);
    bool (*before_checkpoint)(void);
};

struct reply {
    uint32_t result, state;
};

/* `is_starting` says that the process is in cuInit, so that it can be taken to be running. */
bool guard_start(const struct libcuda *libcuda, bool is_starting, handler_finder *find_handler,
                 struct step_hooks hooks);
/* Looks at what the service thread has read. It may change the message. */
void guard_after_read(int fd, void *buffer, size_t bytes);
/* Whether the calling thread is about to answer a message. Any thread may ask. */
bool guard_expects_reply(int fd, size_t bytes);
void guard_before_reply(struct reply *reply);
bool guard_sees_restore(void);
bool guard_sees_lock(void);
bool guard_sees_checkpoint(void);
bool guard_sees_running(void);
/* False while the process is checkpointed, and while its calls do not lead through the gate. */
bool guard_watches_a_context(void);
/* While this is on, work is held although the driver says running. The guard switches it on by
 * itself at an unlock, if a park is waiting for that. */
void guard_hold(bool on);
bool guard_is_holding(void);
/* For an application's thread outside the gate. Once this has returned true, no other call is in
 * the driver and no step is taken, until the release. It fails at once unless the process runs. */
bool guard_hold_other_calls(uint64_t deadline);
void guard_release_other_calls(void);
/* It starts at 1, and grows when a restore moves the process to other GPUs. Any thread may ask. */
uint32_t guard_placement(void);

#endif
