/* The page that the helper shares with ckpttui. layout.py declares the same layout.
 *
 * A process keeps its helper across an upgrade of ckpttui, so new fields go at the end.
 */
#ifndef CKPTTUI_STATUS_H
#define CKPTTUI_STATUS_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define STATUS_ABI 1
#define TRACE_SLOTS 128
#define CPU_MASK_WORDS 16
#define CALL_NAMES 96
#define CALL_NAME_BYTES 48
#define MAX_GPUS 16
#define NOTICE_BYTES 256
#define PROBLEM_BYTES 128
#define PATH_BYTES 256

enum option {
    OPTION_HUGE_PAGES = 1 << 0,
    OPTION_PARALLEL_STAGING = 1 << 1,
    OPTION_PARALLEL_COPY = 1 << 2,
    OPTION_LATE_RELEASE = 1 << 3,
    OPTION_KEEP_IMAGE = 1 << 4,
    OPTION_WAIT_FOR_ROOM = 1 << 5,
    OPTION_TRACE = 1 << 6,
    OPTION_PREPARE = 1 << 7, /* only ckpttui reads this one */
    OPTION_GUARD = 1 << 8,
    OPTION_SPARSE = 1 << 9,
    OPTION_HUGE_ZERO_PAGE = 1 << 10,
    OPTION_ALL_SPEEDUPS = OPTION_HUGE_PAGES | OPTION_PARALLEL_STAGING | OPTION_PARALLEL_COPY |
                          OPTION_LATE_RELEASE | OPTION_PREPARE | OPTION_SPARSE,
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
    COMMAND_PARK,   /* at least this many bytes. With 0, it only brings the host copy up to date */
    COMMAND_UNPARK, /* an allocation may wait for room for this many nanoseconds */
    COMMAND_DROP_COPY,
    COMMAND_SHRINK_COPY, /* to this many bytes of host memory. Parked pages go to its file */
    COMMAND_TAKE_COPY_FILE,
    COMMAND_SAVE_IMAGE,        /* moves the images into the file that comes with it */
    COMMAND_REPLACE_COPY_FILE, /* by one that holds the same bytes */
    COMMAND_WRITE_COPY, /* about this many bytes of parked pages go to its file, and stay in memory */
};

enum guard_state {
    GUARD_UNSUPPORTED = 1, /* this libcuda has another shape, and was left untouched */
    GUARD_OFF,             /* it is not asked for, or it has not yet understood a message */
    GUARD_ON,
    GUARD_UNKNOWN_MESSAGES, /* messages have come, and it has understood none of them */
};

enum phase {
    PHASE_OPEN,
    PHASE_LOCKING, /* GPU work may still be running */
    PHASE_PAUSED,  /* the process is locked or checkpointed, with no step under way */
    PHASE_COPYING, /* a checkpoint or a restore is under way */
    PHASE_PARKED,  /* the driver says running, and memory may be missing */
};

enum park_result { PARK_DONE, PARK_NO_ROOM, PARK_NOT_NOW, PARK_IMPOSSIBLE };

enum request_kind { REQUEST_NONE, REQUEST_MEMORY, REQUEST_CONTEXT };

typedef _Atomic uint64_t word;

struct gpu_terms {
    word uuid[2];
    word keep_free;  /* an allocation that would leave less than this free asks first */
    word obtainable; /* how much more the process could have */
};

/* Times are CLOCK_MONOTONIC, in nanoseconds. */
struct status {
    word abi; /* 0 until the helper has started */

    /* ckpttui writes these. A command runs when the service thread next returns to its poll. */
    word options;
    word cpu_limit;
    word restoring;
    word command_bytes;
    word command;

    word busy_threads;
    word spare_bytes; /* held for the next freeze */
    word staged_bytes;
    word image_address; /* of the first image, if the driver has mapped several */
    word image_bytes;
    word waiting_bytes; /* the allocation that a restore is waiting to make */
    word copy_began_at;
    word copy_ended_at;
    /* These five and the trace only ever grow. */
    word bytes_to_host;
    word bytes_to_gpu;
    word copying_time;
    word mapping_time;
    word unmapping_time;
    struct {
        word key, calls, time;
    } trace[TRACE_SLOTS];

    struct {
        word state; /* enum guard_state */
        word gate;  /* enum phase */
        word waiting_since;
        word last_work_at;
    } guard;

    struct {
        /* ckpttui writes these two. With a file, chunks beyond the budget go there. Those that
         * cannot be written may stay in memory up to the limit. */
        word ram_budget;
        word ram_limit;
        word image_ram_bytes;
        word image_disk_bytes;
        word bytes_to_disk; /* it only ever grows */
        word file_fd;       /* 0 if there is none */
        word socket_fd;     /* 0 if there is none */
        word disk_error;    /* an errno; EBADMSG for damaged bytes */
        word stalled_threads;
    } store;

    word near_cpus[CPU_MASK_WORDS]; /* ckpttui writes the CPUs on the GPU's NUMA node here */

    word all_images_bytes;
    word sync_failed; /* the disk did not confirm what the file holds */

    word bell;           /* it grows when a call begins to wait, and ckpttui sleeps on it */
    word last_work_call; /* an index into `call_names`, whose first name is empty */
    char call_names[CALL_NAMES][CALL_NAME_BYTES];

    /* A call that waits for room. A reader that sees `kind` also sees the fields after it. */
    struct {
        word kind; /* enum request_kind */
        word serial;
        word uuid[2];
        word bytes;
        word attempts; /* more than 1 if granted room has turned out to be too little */
        word began_at;
        word asked_at;
    } request;

    struct {
        word is_supported;
        word awaits_sharer;
        word figures_asked; /* grows with each change of the process's own memory */
        word figures_asked_at;
        /* The sharer writes the rest. */
        word timeout;    /* of a request; 0 if room is not made on demand */
        word max_memory; /* 0 for no limit */
        word allowance;  /* under that limit, what the process may still take without asking */
        word declined;   /* no sharer wants the process */
        word answer;     /* twice the request's serial, plus 1 if it is granted */
        word figures_answered;
    } room;
    struct gpu_terms gpus[MAX_GPUS]; /* the sharer writes these */

    /* A line that the sharer wants on the process's stderr. It writes the text first. */
    struct {
        char text[NOTICE_BYTES];
        word serial;
    } notice;

    struct {
        word is_supported;
        word is_proven; /* the round trip of a scratch allocation has succeeded */
        word has_exported;
        word parkable_bytes; /* until the first park, some of the driver's own count too */
        word parked_bytes;
        word copy_bytes;
        word result; /* of the last command: enum park_result */
        /* ckpttui writes these two. */
        word is_coming;  /* the next lock is a park's, so the host copy stays */
        word host_limit; /* the most that the host copy may grow to */
    } park;
    char park_problem[PROBLEM_BYTES];  /* why the last command failed */
    char park_obstacle[PROBLEM_BYTES]; /* why no park can succeed, if that has been found */

    struct {
        word signalled_at; /* a signal has come that the application handles */
        word given_up_at;  /* the sharer writes this */
    } interrupt;

    /* Slices, and where the host copy is. */
    struct {
        word has_slices; /* this helper knows of them, and can be frozen while it is parked */
        word sliced_bytes;
        word zero_bytes; /* of what is parkable, when it was last digested */
        word was_checkpointed; /* so an export from before the helper came may be unknown to it */
        word has_exported_handle;
        word host_wanted; /* the size that a park needs the host copy to grow to, or 0 */
        word copy_fd;     /* 0 if it has no file */
        word disk_bytes;
        word bytes_from_disk; /* it only ever grows */
        /* ckpttui writes the rest. */
        word disk_limit;
        word has_answered; /* the first request for host memory of the park that is under way */
        word keep_bytes;  /* an unpark gives the host memory beyond this back as it goes */
        word ahead_bytes; /* the park that a copy ahead of need is for; 0 for a whole one */
        word may_park, may_slice;
        word memory_ceiling; /* the most that its RssAnon can be under its limits, or 0 */
        word only_caps;      /* the sharer makes no room, and only keeps it to its max_memory */
    } copy;
    char spill_directory[PATH_BYTES]; /* the sharer writes this; it is empty if there is none */

    /* GPU data that is in the files of a save. */
    struct {
        word can_move_data;
        word holds_image;
        word was_loaded; /* ckpttui writes this. It lasts until the data is back on the GPU */
        word is_damaged; /* some of that data came back changed */
    } save;
    word disk_waiting_time; /* of the copies that needed a chunk from a file; it only ever grows */

    /* The GPU memory that the process holds for its own checkpoint. */
    struct {
        word is_supported;
        word held[MAX_GPUS][2]; /* the UUIDs of the GPUs */
        /* The sharer writes these, and the service thread acts when it next returns to its poll. */
        word wanted[2]; /* a GPU to take one on, or zeros to give them all up */
        word is_asked;
    } reserve;

    /* Of the host copy: what could be given back with no write, and what is only in memory. */
    word spare_copy_bytes, unwritten_copy_bytes;
};

/* It points to private memory until the page is created, and again in a forked child. */
extern struct status *status;
extern int status_fd;

bool status_create(uint64_t options, uint64_t cpu_limit);
void status_reset_in_child(void);
void ring_bell(void);

static inline bool enabled(enum option option) { return status->options & option; }

#endif
