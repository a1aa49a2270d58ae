/* Boost: makes libcuda's checkpoint and restore faster, from inside the process.
 *
 * It rewrites a few of libcuda's own relocation entries and nothing else. Every hook passes
 * straight through unless it is called on the service thread, so that thread is the only one to
 * call the functions below, and they need no locks. docs/boost.md has the whole picture.
 */
#ifndef CKPTTUI_BOOST_H
#define CKPTTUI_BOOST_H

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define CACHE_LINE 64
#define MAX_THREADS 32

/* status.c: the page shared with ckpttui, which finds it as a memfd. status.py mirrors it. */

#define STATUS_ABI 1
#define TRACE_SLOTS 128

enum option {
    OPTION_HUGE_PAGES = 1 << 0,
    OPTION_PARALLEL_STAGING = 1 << 1,
    OPTION_PARALLEL_COPY = 1 << 2,
    OPTION_LATE_RELEASE = 1 << 3,
    OPTION_KEEP_IMAGE = 1 << 4,
    OPTION_WAIT_FOR_ROOM = 1 << 5,
    OPTION_TRACE = 1 << 6,
};

enum command { COMMAND_NONE, COMMAND_PREPARE, COMMAND_RELEASE };

typedef _Atomic uint64_t word;

struct status {
    word abi;

    /* Written by ckpttui. A command runs when the service thread next returns to its poll. */
    word options;
    word cpu_limit;
    word restoring;
    word command_bytes;
    word command;

    /* Written by boost. Times are CLOCK_MONOTONIC, in nanoseconds. */
    word busy_threads;
    word spare_bytes; /* held for the next freeze */
    word staged_bytes;
    word image_address;
    word image_bytes;
    word waiting_bytes; /* the allocation that a restore is waiting to make */
    word copy_began_at;
    word copy_ended_at;
    /* These only ever grow. */
    word bytes_to_host;
    word bytes_to_gpu;
    word copying_time;
    word mapping_time;
    word unmapping_time;
    struct {
        word key, calls, time;
    } trace[TRACE_SLOTS];
};

extern struct status *status;

bool status_publish(uint64_t options, uint64_t cpu_limit);

static inline bool enabled(enum option option) { return status->options & option; }

/* threads.c */

uint64_t now(void);
void pause_for(uint64_t nanoseconds);
size_t usable_cpus(void);
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
void name_helper_thread(void);

/* hooks.c */

#define ALL_SPEEDUPS \
    (OPTION_HUGE_PAGES | OPTION_PARALLEL_STAGING | OPTION_PARALLEL_COPY | OPTION_LATE_RELEASE)

/* `code` is an address that must lie in libcuda, or NULL for whichever libcuda is loaded. */
void install_hooks(const void *code, uint64_t options, uint64_t cpu_limit);

/* relocations.c */

struct hook {
    const char *symbol;
    void (*replacement)(void);
    bool required;
};

struct libcuda {
    uintptr_t base;
    const void *headers;
    size_t header_count;
};

bool find_libcuda(const void *code, struct libcuda *found);
bool can_redirect(const struct libcuda *libcuda, const struct hook *hooks, size_t count);
void redirect(const struct libcuda *libcuda, const struct hook *hooks, size_t count);

/* image.c */

void *image_map(void *address, size_t bytes, int flags);
int image_unmap(void *address, size_t bytes);
bool image_contains(const void *address);
void image_prepare(size_t bytes);
void image_release_spare(void);
void image_forget(void);

/* copy.c and kernels.c */

enum direction { TO_HOST, TO_GPU };

void copy_piece(char *to, const char *from, size_t bytes, enum direction direction);
void copy_finish(void);
void copy_forget(void);

void choose_kernels(size_t threads);
void stream_copy(char *to, const char *from, size_t bytes, enum direction direction);

/* ioctls.c */

bool is_gpu_allocation(unsigned long request, const void *argument);
int patient_allocation(int fd, unsigned long request, void *argument);
void trace_ioctl(unsigned long request, const void *argument, uint64_t time);

#endif
