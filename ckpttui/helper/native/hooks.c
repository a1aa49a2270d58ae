/* What libcuda calls in place of libc. Only the service thread's calls are treated specially. */
#include "guard.h"
#include "store.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <unistd.h>

#define IMAGE_FLAGS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE)
#define SMALLEST_IMAGE (4 * MIB)

static _Atomic pid_t installed_in;

/* The service thread's own notes. */
static const char *last_piece_read; /* finds an image that was mapped before the helper came */
static bool restore_comes_next;

bool in_forked_child(void)
{
    return installed_in != getpid();
}

bool on_service_thread(void)
{
    char name[16] = "";
    prctl(PR_GET_NAME, name);
    return strncmp(name, "cuda", 4) == 0 && strspn(name + 4, "0123456789abcdef") == 11 &&
           !in_forked_child();
}

static void *hooked_mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t at)
{
    if ((flags & ~MAP_FIXED) != IMAGE_FLAGS || protection != (PROT_READ | PROT_WRITE) ||
        bytes < SMALLEST_IMAGE || !on_service_thread())
        return mmap(address, bytes, protection, flags, fd, at);

    uint64_t began = now();
    void *image = image_map(address, bytes, flags);
    status->mapping_time += now() - began;
    return image;
}

static int hooked_munmap(void *address, size_t bytes)
{
    if (!(bytes >= SMALLEST_IMAGE || image_contains(address)) || !on_service_thread())
        return munmap(address, bytes);
    if (!image_contains(address) && (uintptr_t)last_piece_read - (uintptr_t)address >= bytes)
        return munmap(address, bytes);

    last_piece_read = NULL;
    uint64_t began = now();
    copy_finish();
    int result = image_unmap(address, bytes);
    status->unmapping_time += now() - began;
    return result;
}

/* memmove, because an unversioned memcpy binds to glibc's oldest and slowest one. */
static void *hooked_memcpy(void *to, const void *from, size_t bytes)
{
    bool to_image = image_contains(to), from_image = image_contains(from);
    if (!bytes || !(bytes >= SMALLEST_PIECE || to_image || from_image) || !on_service_thread())
        return memmove(to, from, bytes);

    uint64_t began = now();
    if (to_image)
        store_write(to, from, bytes);
    else if (from_image)
        store_read(to, from, bytes);
    else
        copy_piece(to, from, bytes, TO_GPU, false);
    uint64_t ended = now();

    if (bytes >= SMALLEST_PIECE) {
        if (!status->copy_began_at)
            status->copy_began_at = began;
        status->copy_ended_at = ended;
        last_piece_read = to_image ? NULL : from;
    }
    status->copying_time += ended - began;
    *(to_image ? &status->bytes_to_host : &status->bytes_to_gpu) += bytes;
    return to;
}

static int hooked_ioctl(int fd, unsigned long request, void *argument)
{
    bool may_wait = enabled(OPTION_WAIT_FOR_ROOM) && is_gpu_allocation(request, argument);
    if (!(may_wait || enabled(OPTION_TRACE)) || !on_service_thread())
        return ioctl(fd, request, argument);

    uint64_t began = now();
    int result = may_wait && (restore_comes_next || status->restoring)
                     ? patient_allocation(fd, request, argument)
                     : ioctl(fd, request, argument);
    if (enabled(OPTION_TRACE))
        trace_ioctl(request, argument, now() - began);
    return result;
}

static void obey(enum command command, uint64_t argument)
{
    if (command == COMMAND_PREPARE)
        image_prepare(argument);
    else if (command == COMMAND_RELEASE)
        image_release_spare();
    else if (command == COMMAND_OFFER_SOCKET)
        offer_socket();
    else if (command == COMMAND_TAKE_FILE)
        take_file(argument);
    else if (command == COMMAND_DROP_FILE && !status->image_disk_bytes)
        disk_close();
    else if (command == COMMAND_SPILL && disk_is_open())
        store_spill();
    else if (command == COMMAND_VERIFY && disk_is_open())
        disk_verify();
}

void finish_step(void)
{
    copy_finish();
    store_settle();
}

/* The service thread is back at its poll: whatever it was asked to do is over. */
static void between_messages(void)
{
    finish_step();
    last_piece_read = NULL;
    restore_comes_next = status->image_bytes != 0;

    enum command command = (enum command)status->command;
    if (command != COMMAND_NONE) {
        obey(command, status->command_bytes);
        status->command = COMMAND_NONE;
    }
}

static int hooked_poll(struct pollfd *fds, nfds_t count, int timeout)
{
    if (timeout < 0 && on_service_thread()) {
        int error = errno;
        between_messages();
        errno = error;
    }
    return poll(fds, count, timeout);
}

#define HOOK(symbol, replacement, required) {symbol, (void (*)(void))replacement, required}

/* In this order: nothing may start threads or hold an image before the hook that ends it is in. */
static const struct hook hooks[] = {
    HOOK("poll", hooked_poll, true),     HOOK("munmap", hooked_munmap, true),
    HOOK("memcpy", hooked_memcpy, true), HOOK("mmap", hooked_mmap, true),
    HOOK("mmap64", hooked_mmap, false),  HOOK("ioctl", hooked_ioctl, true),
};

/* The reply's hook comes first: it opens the gate that the request's hook closes. */
static const struct hook guard_hooks[] = {
    HOOK("write", guarded_write, true),
    HOOK("read", guarded_read, true),
};

static void install_guard(const struct libcuda *libcuda, bool known_to_run)
{
    const size_t count = sizeof guard_hooks / sizeof *guard_hooks;
    status->guard = GUARD_UNSUPPORTED;
    if (can_redirect(libcuda, guard_hooks, count) && guard_start(libcuda, known_to_run))
        redirect(libcuda, guard_hooks, count);
}

void install_hooks(const void *code, uint64_t options, uint64_t cpu_limit)
{
    const size_t count = sizeof hooks / sizeof *hooks;
    struct libcuda libcuda;
    pid_t self = getpid();
    if (installed_in == self || !find_libcuda(code, &libcuda) ||
        !can_redirect(&libcuda, hooks, count) || atomic_exchange(&installed_in, self) == self)
        return;

    /* A forked child starts with its parent's notes, but with none of its threads or images. */
    image_forget();
    copy_forget();
    restore_comes_next = false;
    if (!status_publish(options, cpu_limit)) {
        installed_in = 0;
        return;
    }
    redirect(&libcuda, hooks, count);
    /* Only a preloaded helper is given `code`, and it is there before anything can be locked. */
    install_guard(&libcuda, code != NULL);
}
