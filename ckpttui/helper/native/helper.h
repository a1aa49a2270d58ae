/* The helper: ckpttui's library inside a CUDA process. Boost makes the checkpoint and the restore
 * faster, and the guard (guard.h) keeps CUDA calls safe in between.
 *
 * It rewrites a few of libcuda's own relocation entries. Every hook passes straight through unless
 * it is called on the service thread, so that thread is the only one to call the functions below,
 * and they need no locks. docs/helper.md has the whole picture.
 */
#ifndef CKPTTUI_HELPER_H
#define CKPTTUI_HELPER_H

#define _GNU_SOURCE
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define HUGE_PAGE (2 * MIB)
#define CACHE_LINE 64
#define MAX_THREADS 32
#define CPU_MASK_WORDS 16
#define MILLISECOND ((uint64_t)1000000) /* in nanoseconds */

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
    OPTION_GUARD = 1 << 8,
    OPTION_SPARSE = 1 << 9,
    OPTION_HUGE_ZERO_PAGE = 1 << 10,
};

enum command {
    COMMAND_NONE,
    COMMAND_PREPARE,
    COMMAND_RELEASE,
    COMMAND_OFFER_SOCKET,
    COMMAND_TAKE_FILE,
    COMMAND_DROP_FILE,
    COMMAND_SPILL,
    COMMAND_VERIFY,
};

typedef _Atomic uint64_t word;

struct status {
    word abi;

    /* Written by ckpttui. A command runs when the service thread next returns to its poll. */
    word options;
    word cpu_limit;
    word restoring;
    word command_bytes;
    word command;

    /* Written by the helper. Times are CLOCK_MONOTONIC, in nanoseconds. */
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

    /* Written by the guard. The page of release 0.1.0 ends above, so there these read as 0. */
    word guard; /* enum guard_state */
    word gate;  /* enum phase */
    word waiting_since;
    word last_work_at;

    /* Written by ckpttui. With a file, chunks beyond the budget go there. Those that cannot be
     * written may stay in memory up to the limit. */
    word ram_budget;
    word ram_limit;
    /* Written by the store. An fd of 0 is none. */
    word image_ram_bytes;
    word image_disk_bytes;
    word bytes_to_disk; /* it only ever grows */
    word file_fd;
    word socket_fd;
    word disk_error; /* an errno; EBADMSG for damaged bytes */
    word stalled_threads;

    word near_cpus[CPU_MASK_WORDS]; /* written by ckpttui: those on the GPU's NUMA node */
};

extern struct status *status;

bool status_publish(uint64_t options, uint64_t cpu_limit);

static inline bool enabled(enum option option) { return status->options & option; }

/* numbers.c */

/* Reads a decimal number, or a hexadecimal one after 0x, and moves `text` past it. */
uint64_t parse_number(const char **text);

/* threads.c */

#define HELPER_THREAD_NAME "ckpttui-boost"

uint64_t now(void);
void pause_for(uint64_t nanoseconds);
size_t usable_cpus(void);
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
void become_helper_thread(void);
void relax(unsigned *spins);
/* Runs `work` on this thread and on one more for each other CPU, and waits for them all. */
void on_every_cpu(void (*work)(void));

/* hooks.c */

#define ALL_SPEEDUPS \
    (OPTION_HUGE_PAGES | OPTION_PARALLEL_STAGING | OPTION_PARALLEL_COPY | OPTION_LATE_RELEASE | \
     OPTION_SPARSE)

bool in_forked_child(void);
bool on_service_thread(void);
void finish_step(void);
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
bool is_writable(const struct libcuda *library, const void *address);
bool is_code(const struct libcuda *library, const void *address);
/* Calls `visit` for each function that the library exports, until that returns false. */
typedef bool visitor(const struct libcuda *library, const char *name, const uint8_t *code);
bool each_function(const struct libcuda *library, visitor *visit);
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

#define SMALLEST_PIECE (256 * KIB) /* a shorter copy is not worth sharing out */

/* While the crew also stages, its cores are the limit, and it has no time to flush cache lines. */
enum direction { TO_HOST, TO_GPU, TO_HOST_WHILE_STAGING };
typedef void copier(char *to, const char *from, size_t bytes);

void copy_piece(char *to, const char *from, size_t bytes, enum direction direction,
                bool skip_zeros);
void copy_finish(void);
void copy_forget(void);

void choose_kernels(size_t threads);
void stream_copy(char *to, const char *from, size_t bytes, enum direction direction);
bool is_zero(const char *bytes, size_t count);
/* Takes lines that were only read out of this core's caches, as stream_copy() does. */
void release_lines(const char *start, size_t bytes);

/* ioctls.c */

bool is_gpu_allocation(unsigned long request, const void *argument);
int patient_allocation(int fd, unsigned long request, void *argument);
void trace_ioctl(unsigned long request, const void *argument, uint64_t time);

#endif
