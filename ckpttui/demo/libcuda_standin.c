/* Stands in for libcuda as the helper sees it. It reaches libc through its own JUMP_SLOT entries,
 * and its entry points have the real ones' shape, and kill a checkpointed process as those do. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { RUNNING, LOCKED, CHECKPOINTED };
enum { SUCCESS, INVALID_VALUE, NOT_INITIALIZED = 3, OPERATING_SYSTEM = 304, NOT_READY = 600 };

static _Atomic uint64_t state, kernel_ends_at, wakes_after = 1000000;
static pid_t owner;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

static void *idle(void *unused)
{
    return unused;
}

/* Like cuInit, this starts a thread, and then the library that CUDA_INJECTION64_PATH names. */
void standin_init(void)
{
    pthread_t thread;
    owner = getpid();
    if (pthread_create(&thread, NULL, idle, NULL) == 0)
        pthread_join(thread, NULL);
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path && *path ? dlopen(path, RTLD_NOW) : NULL;
    int (*initialize)(void) = library ? (int (*)(void))dlsym(library, "InitializeInjection") : NULL;
    if (initialize)
        initialize();
}

/* Sends this library's ioctls to `function`, which plays the kernel module. It goes into the
 * JUMP_SLOT entry, so that a hook which is installed later lies in front of it. */
void standin_set_kernel_module(void *function)
{
    extern const Elf64_Ehdr __ehdr_start __attribute__((visibility("hidden")));
    uintptr_t base = (uintptr_t)&__ehdr_start, tags[DT_JMPREL + 1] = {0};
    for (const Elf64_Dyn *entry = _DYNAMIC; entry->d_tag; entry++)
        if (entry->d_tag <= DT_JMPREL)
            tags[entry->d_tag] = entry->d_un.d_val;
    const Elf64_Rela *relocations = (void *)tags[DT_JMPREL];
    const Elf64_Sym *symbols = (void *)tags[DT_SYMTAB];
    for (size_t i = 0; i < tags[DT_PLTRELSZ] / sizeof *relocations; i++) {
        const Elf64_Sym *symbol = &symbols[ELF64_R_SYM(relocations[i].r_info)];
        const char *name = (char *)tags[DT_STRTAB] + symbol->st_name;
        uintptr_t slot = base + relocations[i].r_offset, page = slot & -(uintptr_t)getpagesize();
        if (strcmp(name, "ioctl") == 0 && mprotect((void *)page, 1, PROT_READ | PROT_WRITE) == 0)
            *(void **)slot = function;
    }
}

int standin_poll(struct pollfd *fds, nfds_t count, int timeout)
{
    return poll(fds, count, timeout);
}

ssize_t standin_read(int fd, void *buffer, size_t bytes)
{
    return read(fd, buffer, bytes);
}

ssize_t standin_write(int fd, const void *buffer, size_t bytes)
{
    return write(fd, buffer, bytes);
}

void *standin_mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t offset)
{
    return mmap(address, bytes, protection, flags, fd, offset);
}

int standin_munmap(void *address, size_t bytes)
{
    return munmap(address, bytes);
}

void *standin_memcpy(void *to, const void *from, size_t bytes)
{
    return memcpy(to, from, bytes);
}

int standin_ioctl(int fd, unsigned long request, void *argument)
{
    return ioctl(fd, request, argument);
}

void standin_set_state(uint64_t value)
{
    pthread_mutex_lock(&mutex);
    state = value;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&mutex);
}

void standin_set_kernel_ends_at(uint64_t nanoseconds)
{
    kernel_ends_at = nanoseconds;
}

/* How long a synchronisation sleeps between two looks at the kernel. */
void standin_set_wakes_after(uint64_t nanoseconds)
{
    wakes_after = nanoseconds;
}

static int query(void)
{
    if (getpid() != owner)
        return NOT_INITIALIZED;
    if (state == CHECKPOINTED)
        raise(SIGSEGV);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000ULL + now.tv_nsec < kernel_ends_at ? NOT_READY : SUCCESS;
}

static int synchronize(void)
{
    int result;
    while ((result = query()) == NOT_READY)
        nanosleep(&(struct timespec){wakes_after / 1000000000, wakes_after % 1000000000}, NULL);
    return result;
}

static int await_unlock(void)
{
    if (getpid() != owner)
        return NOT_INITIALIZED;
    pthread_mutex_lock(&mutex);
    while (state != RUNNING)
        pthread_cond_wait(&changed, &mutex);
    pthread_mutex_unlock(&mutex);
    return SUCCESS;
}

#include "libcuda_standin_kernels.h"

/* Five of these arguments travel on the stack. */
static int launch(uint64_t a, uint64_t b, uint64_t c, uint64_t d, uint64_t e, uint64_t f,
                  uint64_t g, uint64_t h, uint64_t i, uint64_t j, uint64_t k)
{
    if (a == (uintptr_t)digest_pages || a == (uintptr_t)move_pages)
        return ((kernel *)a)((uint32_t)b, (void ***)j);
    const uint64_t given[] = {a, b, c, d, e, f, g, h, i, j, k};
    for (size_t at = 0; at < sizeof given / sizeof *given; at++)
        if (given[at] != at + 1)
            return INVALID_VALUE;
    return await_unlock();
}

static int set_float(uint64_t one, float half)
{
    return one == 1 && half == 0.5f ? await_unlock() : INVALID_VALUE;
}

static int copy_and_wait(void)
{
    int result = await_unlock();
    return result ? result : synchronize();
}

/* Python plays the part of the driver that manages memory. Without it, these calls do nothing. */
enum {
    ALLOCATE,
    FREE,
    MAKE_CONTEXT,
    FREE_BYTES,
    TOTAL_BYTES,
    HAS_CONTEXT,
    ALLOCATE_IN_POOL,
    FIND_RANGE,
    CHECK_COPY,
    PACE_COPY,
    TRIM_POOL
};
static int (*memory_manager)(int operation, uint64_t argument, uint64_t *result);
static unsigned char device_uuid[16];

void standin_set_memory_manager(void *function, const void *uuid)
{
    memory_manager = function;
    memcpy(device_uuid, uuid, sizeof device_uuid);
}

static int manage(int operation, uint64_t argument, uint64_t *result)
{
    return memory_manager ? memory_manager(operation, argument, result) : SUCCESS;
}

static int allocate(uint64_t *address, size_t bytes)
{
    int result = await_unlock();
    return result ? result : manage(ALLOCATE, bytes, address);
}

static int allocate_in_pool(uint64_t *address, size_t bytes)
{
    int result = await_unlock();
    return result ? result : manage(ALLOCATE_IN_POOL, bytes, address);
}

static int trim_pool(void)
{
    uint64_t unused;
    return manage(TRIM_POOL, 0, &unused);
}

static int find_range(uint64_t *base, uint64_t *size, uint64_t address)
{
    *size = 0;
    return manage(FIND_RANGE, address, base);
}

static int copy(uint64_t to, uint64_t from, size_t bytes, uint64_t on_gpu)
{
    uint64_t unused;
    int result = manage(CHECK_COPY, on_gpu, &unused);
    if (result)
        return result;
    memmove((void *)to, (void *)from, bytes);
    return manage(PACE_COPY, bytes, &unused);
}

static int copy_to_gpu(uint64_t to, uint64_t from, size_t bytes)
{
    return copy(to, from, bytes, to);
}

static int copy_to_host(uint64_t to, uint64_t from, size_t bytes)
{
    return copy(to, from, bytes, from);
}

/* The real one takes an unused part of a pool for host memory. */
static int copy_either_way(uint64_t to, uint64_t from, size_t bytes)
{
    uint64_t unused;
    if (manage(CHECK_COPY, to, &unused) || manage(CHECK_COPY, from, &unused))
        raise(SIGSEGV);
    return copy(to, from, bytes, to);
}

/* Each element has one byte. */
static int create_array(uint64_t *handle, const uint64_t *width_and_height)
{
    return allocate(handle, width_and_height[0] * width_and_height[1]);
}

static int set_bytes(void *to, int value, size_t bytes)
{
    memset(to, value, bytes);
    return SUCCESS;
}

static int run_function(void (*function)(void))
{
    int result = await_unlock();
    if (!result)
        function();
    return result;
}

/* For a handle or an address, which is the same as the second argument. */
static int return_second(uint64_t *result, uint64_t second)
{
    *result = second;
    return SUCCESS;
}

static int get_function(kernel **function, void *module, const char *name)
{
    *function = strcmp(name, "digest_pages") == 0 ? digest_pages : move_pages;
    return strstr(module, name) ? SUCCESS : INVALID_VALUE;
}

static int get_device_count(int *count)
{
    *count = 1;
    return SUCCESS;
}

static int get_context_id(void *context, uint64_t *id)
{
    *id = !!context;
    return SUCCESS;
}

static int free_memory(uint64_t address)
{
    int result = await_unlock();
    return result ? result : manage(FREE, address, &address);
}

static int retain_context(uint64_t *context)
{
    int result = await_unlock();
    return result ? result : manage(MAKE_CONTEXT, 0, context);
}

static int get_context_state(int device, int *flags, int *is_active)
{
    uint64_t active = 1;
    int result = manage(HAS_CONTEXT, device, &active);
    *flags = 0, *is_active = (int)active;
    return result;
}

static int ask_the_device(void)
{
    return state == CHECKPOINTED ? OPERATING_SYSTEM : SUCCESS;
}

static int get_total_memory(uint64_t *total)
{
    return ask_the_device() ? OPERATING_SYSTEM : manage(TOTAL_BYTES, 0, total);
}

static int get_memory_figures(uint64_t *free, uint64_t *total)
{
    return get_total_memory(total) ? OPERATING_SYSTEM : manage(FREE_BYTES, 0, free);
}

static int get_pool(uint64_t *pool)
{
    *pool = 77;
    return await_unlock();
}

static int get_pool_attribute(uint64_t pool, int attribute, uint64_t *value)
{
    *value = pool + (uint64_t)attribute;
    return await_unlock();
}

/* There is one context, and retaining it gives 1. */
static int get_current_context(uint64_t *context)
{
    *context = 1;
    return SUCCESS;
}

static int find_no_handle(void)
{
    return INVALID_VALUE;
}

static int get_attribute(int *value, int attribute)
{
    *value = ask_the_device() ? 0 : 1000 + attribute;
    return ask_the_device();
}

static int get_name(char *name, int room)
{
    snprintf(name, room, "%s", ask_the_device() ? "" : "Simulated GPU");
    return ask_the_device();
}

static int get_uuid(void *uuid)
{
    memmove(uuid, device_uuid, sizeof device_uuid);
    return ask_the_device();
}

/* A stand-in sees one GPU. */
static int get_device(int *device)
{
    *device = 0;
    return SUCCESS;
}

static int harmless(void)
{
    return SUCCESS;
}

/* Like NVML's calls, this one has no gate, and the driver holds it while the process is frozen. */
int nvmlDeviceGetMemoryInfo(void)
{
    return await_unlock();
}

__attribute__((used)) static int shut_down;

/* A test plays profiler by writing to `standin_slot_NAME`. */
#if defined(__x86_64__)
#define ENTRY(name, function)                                                    \
    __attribute__((used)) static void *slot_##name = (void *)function;           \
    void **standin_slot_##name = &slot_##name;                                   \
    __asm__(".pushsection .text\n.globl " #name "\n.type " #name ", @function\n" \
            #name ": cmpl $0x321cba00, shut_down(%rip)\n"                        \
            "je 1f\njmp *slot_" #name "(%rip)\n"                                 \
            "1: mov $4, %eax\nret\n.popsection")
#else
#define ENTRY(name, function) __typeof__(function) name __attribute__((alias(#function)))
#endif

ENTRY(cuCtxSynchronize, synchronize);
ENTRY(cuStreamSynchronize_ptsz, synchronize);
ENTRY(cuStreamQuery, query);
ENTRY(cuEventElapsedTime, query);
ENTRY(cuStreamSynchronize, synchronize);
ENTRY(cuMemGetInfo_v2, get_memory_figures);
ENTRY(cuDeviceTotalMem_v2, get_total_memory);
ENTRY(cuDeviceGetAttribute, get_attribute);
ENTRY(cuDeviceGetName, get_name);
ENTRY(cuDeviceGetUuid_v2, get_uuid);
ENTRY(cuCtxGetDevice, get_device);
ENTRY(cuDevicePrimaryCtxRetain, retain_context);
ENTRY(cuDevicePrimaryCtxGetState, get_context_state);
ENTRY(cuMemAlloc_v2, allocate);
ENTRY(cuMemCreate, allocate);
ENTRY(cuMemAllocAsync, allocate_in_pool);
ENTRY(cuMemFree_v2, free_memory);
ENTRY(cuMemRelease, free_memory);
ENTRY(cuMemFreeAsync, free_memory);
ENTRY(cuMemFreeAsync_ptsz, free_memory);
ENTRY(cuDeviceGetMemPool, harmless);
ENTRY(cuMemPoolTrimTo, trim_pool);
ENTRY(cuLaunchKernel, launch);
ENTRY(cuParamSetf, set_float);
ENTRY(cuMemcpyDtoH_v2, copy_and_wait);
ENTRY(cuCtxSetCurrent, harmless);
ENTRY(cuStreamIsCapturing, harmless);
ENTRY(cuCtxGetCurrent, get_current_context);
ENTRY(cuLaunchHostFunc, run_function);
ENTRY(cuCtxGetId, get_context_id);
ENTRY(cuDeviceGetCount, get_device_count);
ENTRY(cuDevicePrimaryCtxRelease_v2, harmless);
ENTRY(cuIpcGetMemHandle, harmless);
ENTRY(cuMemGetAddressRange_v2, find_range);
ENTRY(cuMemHostGetDevicePointer_v2, return_second);
ENTRY(cuMemHostRegister_v2, harmless);
ENTRY(cuMemHostUnregister, harmless);
ENTRY(cuMemcpyAsync, copy_either_way);
ENTRY(cuMemcpyDtoHAsync_v2, copy_to_host);
ENTRY(cuMemcpyHtoDAsync_v2, copy_to_gpu);
ENTRY(cuArrayCreate_v2, create_array);
ENTRY(cuArrayDestroy, free_memory);
ENTRY(cuMipmappedArrayDestroy, free_memory);
ENTRY(cuCtxEnablePeerAccess, harmless);
ENTRY(cuCtxRecordEvent, harmless);
ENTRY(cuCtxSetFlags, harmless);
ENTRY(cuDeviceGetDefaultMemPool, get_pool);
ENTRY(cuEventCreate, harmless);
ENTRY(cuEventDestroy_v2, harmless);
ENTRY(cuEventQuery, query);
ENTRY(cuMemExportToShareableHandle, harmless);
ENTRY(cuMemPoolGetAttribute, get_pool_attribute);
ENTRY(cuMemRetainAllocationHandle, find_no_handle);
ENTRY(cuStreamBeginRecaptureToGraph, harmless);
ENTRY(cuMemsetD8Async, set_bytes);
ENTRY(cuModuleGetFunction, get_function);
ENTRY(cuModuleLoadData, return_second);
ENTRY(cuPointerGetAttribute, harmless);
ENTRY(cuStreamBeginCapture_v2, harmless);
ENTRY(cuStreamCreate, return_second);
ENTRY(cuStreamEndCapture, harmless);
ENTRY(cuThreadExchangeStreamCaptureMode, harmless);
ENTRY(cuInventedNextYear, query);

#ifdef STANDIN_ODD_ENTRY
int cuWithoutASlot(void)
{
    return query();
}
#endif
