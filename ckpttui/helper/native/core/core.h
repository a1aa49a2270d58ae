/* What the guard and the image store both build on. Nothing in this folder depends on either. */
#ifndef CKPTTUI_CORE_H
#define CKPTTUI_CORE_H

#define _GNU_SOURCE
#include "status.h"

#include <pthread.h>
#include <stddef.h>
#include <sys/resource.h>

#define SPINS_BEFORE_SLEEP 20000
#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define SMALL_PAGE (4 * KIB)
#define HUGE_PAGE (2 * MIB)
#define CACHE_LINE 64
#define MILLISECOND ((uint64_t)1000000) /* in nanoseconds */
#define COUNT(array) (sizeof array / sizeof *array)

static inline uint64_t at_most(uint64_t count, uint64_t limit)
{
    return count < limit ? count : limit;
}

/* notice.c */

/* A thread that waits for the GPU calls this now and then. */
void print_any_notice(void);
void print_own_notice(const char *line);
/* A new wait begins with this, since a notice that has not been printed is about the last. */
void discard_notice(void);
void notice_reset_in_child(void);

/* numbers.c */

/* Reads a decimal number, or a hexadecimal one after 0x, and moves `text` past it. */
uint64_t parse_number(const char **text);

/* proc.c */

bool read_at(const char *path, void *buffer, size_t bytes, uint64_t offset);
/* `text` must start out zeroed. */
bool read_task_file(pid_t thread, const char *file, char *text, size_t bytes);
/* The thread's state letter, or 0 if it has ended. */
char thread_state(pid_t thread);

/* process.c */

/* Records that the helper serves this process, and not the one that it was forked from. */
void adopt_process(void);
bool is_adopted_process(void);
bool has_service_thread_name(void);
bool on_service_thread(void);
uint64_t soft_limit(int resource);

/* threads.c */

#define HELPER_THREAD_NAME "ckpttui-boost"

uint64_t now(void);
void pause_for(uint64_t nanoseconds);
/* One round of a busy wait. It begins to sleep once `spins` has grown large. */
void spin_or_sleep(unsigned *spins);
size_t usable_cpus(void);
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
void become_helper_thread(void);
/* Runs `work` on this thread and on one more for each other CPU, and waits for them all. */
void on_every_cpu(void (*work)(void *), void *argument);

/* elf.c */

struct libcuda {
    uintptr_t base;
    const void *headers;
    size_t header_count;
};

/* `code` is an address that must lie in libcuda, or NULL for whichever libcuda is loaded. */
bool find_libcuda(const void *code, struct libcuda *found);
bool is_writable(const struct libcuda *library, const void *address);
bool is_code(const struct libcuda *library, const void *address);
/* Calls `visit` for each function that the library exports, until that returns false. */
typedef bool visitor(const struct libcuda *library, const char *name, const uint8_t *code);
bool each_function(const struct libcuda *library, visitor *visit);
/* It takes whatever integers and pointers the real function takes. NULL if there is none. */
typedef int cuda_function(uint64_t, ...);
#define FUNCTION_FIELD(name) cuda_function *name;
cuda_function *find_function(const struct libcuda *library, const char *name);
/* The JUMP_SLOT entry through which the library calls `symbol`. NULL unless it is writable. */
void *_Atomic *find_relocation(const struct libcuda *library, const char *symbol);

#endif
