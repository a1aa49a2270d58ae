/* The functions that libcuda calls in place of libc's.
 *
 * Only the service thread drives the guard and the images, so they need no locks. Another thread's
 * call is passed on, and at most recorded.
 */
#include "guard/guard.h"
#include "helper.h"
#include "image/image.h"
#include "park/park.h"
#include "room/room.h"

#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define IMAGE_FLAGS (MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE)
#define SMALLEST_IMAGE (4 * MIB)

enum need { REQUIRED, OPTIONAL, FOR_GUARD };

/* Each row has a symbol, its hook, the function that the hook passes calls on to by default, and
 * how much it is needed. A hook that ends something comes before the one that begins it, because
 * they are installed in this order. memmove stands in for memcpy, whose unversioned symbol binds to
 * glibc's oldest and slowest version. */
#define HOOKS(ROW)                                      \
    ROW(poll, ckpttui_hooked_poll, poll, REQUIRED)      \
    ROW(munmap, hooked_munmap, munmap, REQUIRED)        \
    ROW(memcpy, hooked_memcpy, memmove, REQUIRED)       \
    ROW(mmap, hooked_mmap, mmap, REQUIRED)              \
    ROW(mmap64, hooked_mmap, mmap, OPTIONAL)            \
    ROW(ioctl, hooked_ioctl, plain_ioctl, REQUIRED)     \
    ROW(write, hooked_write, write, FOR_GUARD)          \
    ROW(read, hooked_read, read, FOR_GUARD)

static int plain_ioctl(int fd, unsigned long request, void *argument)
{
    return ioctl(fd, request, argument);
}

/* Where each hook passes calls on to. */
#define NEXT_FIELD(symbol, hook, fallback, need) __typeof__(&fallback) symbol;
#define NEXT_VALUE(symbol, hook, fallback, need) fallback,
static struct {
    HOOKS(NEXT_FIELD)
} next = {HOOKS(NEXT_VALUE)};

static const char *last_piece_read; /* it reveals an image that was mapped before the helper came */
static bool restore_comes_next;

static void restore_poll_hook(void);

static void *hooked_mmap(void *address, size_t bytes, int protection, int flags, int fd, off_t at)
{
    if ((flags & ~MAP_FIXED) != IMAGE_FLAGS || protection != (PROT_READ | PROT_WRITE) ||
        bytes < SMALLEST_IMAGE || !on_service_thread())
        return next.mmap(address, bytes, protection, flags, fd, at);

    uint64_t began = now();
    void *image = image_map(address, bytes, flags);
    status->mapping_time += now() - began;
    return image;
}

static int hooked_munmap(void *address, size_t bytes)
{
    bool is_image = store_find(address, bytes);
    if (!(is_image || bytes >= SMALLEST_IMAGE) || !on_service_thread() ||
        !(is_image || (uintptr_t)last_piece_read - (uintptr_t)address < bytes))
        return next.munmap(address, bytes);

    last_piece_read = NULL;
    uint64_t began = now();
    int result = image_unmap(address, bytes);
    status->unmapping_time += now() - began;
    return result;
}

/* Either end may be on disk, and a store has only one range in memory for sure at a time. */
static void copy_between_images(struct store *target, char *to, struct store *source,
                                const char *from, size_t bytes)
{
    static char buffer[64 * KIB];
    for (size_t at = 0; at < bytes; at += sizeof buffer) {
        size_t length = bytes - at < sizeof buffer ? bytes - at : sizeof buffer;
        store_read(source, buffer, from + at, length);
        store_write(target, to + at, buffer, length);
    }
}

static void *hooked_memcpy(void *to, const void *from, size_t bytes)
{
    struct store *target = store_find(to, 1), *source = store_find(from, 1);
    if (!bytes || !(bytes >= SMALLEST_PIECE || target || source) || !on_service_thread())
        return memmove(to, from, bytes);

    uint64_t began = now();
    if (target && source)
        copy_between_images(target, to, source, from, bytes);
    else if (target)
        store_write(target, to, from, bytes);
    else if (source)
        store_read(source, to, from, bytes);
    else
        copy_piece(to, from, bytes, TO_GPU, NULL);
    uint64_t ended = now();

    if (bytes >= SMALLEST_PIECE) {
        if (!status->copy_began_at)
            status->copy_began_at = began;
        status->copy_ended_at = ended;
        last_piece_read = target ? NULL : from;
    }
    status->copying_time += ended - began;
    *(target ? &status->bytes_to_host : &status->bytes_to_gpu) += bytes;
    return to;
}

static int send_to_driver(int fd, unsigned long request, void *argument)
{
    return send_beside_reserves(next.ioctl, fd, request, argument);
}

static int send_recorded(int fd, unsigned long request, void *argument)
{
    return send_and_record(send_to_driver, fd, request, argument);
}

/* The driver takes and frees its other objects with the same ioctls, so this counts too many. */
static int count_memory_change(int fd, unsigned long request, void *argument)
{
    int result = send_recorded(fd, request, argument);
    memory_taken += is_rm_call(request, RM_ALLOC);
    memory_changes++;
    return result;
}

static int hooked_ioctl(int fd, unsigned long request, void *argument)
{
    if ((is_rm_call(request, RM_ALLOC) || is_rm_call(request, RM_FREE)) && !on_service_thread())
        return count_memory_change(fd, request, argument);
    bool may_wait = enabled(OPTION_WAIT_FOR_ROOM) && is_gpu_allocation(request, argument);
    if (!(may_wait || enabled(OPTION_TRACE)) || !on_service_thread())
        return send_recorded(fd, request, argument);

    uint64_t began = now();
    int result = may_wait && (restore_comes_next || status->restoring || guard_sees_restore())
                     ? allocate_when_there_is_room(send_recorded, fd, request, argument)
                     : send_recorded(fd, request, argument);
    if (enabled(OPTION_TRACE))
        trace_ioctl(request, argument, now() - began);
    return result;
}

static ssize_t hooked_read(int fd, void *buffer, size_t bytes)
{
    ssize_t got = next.read(fd, buffer, bytes);
    if (got > (ssize_t)sizeof(struct reply) && on_service_thread()) {
        int error = errno;
        restore_poll_hook();
        /* This message may switch the guard on. Until now an export would have gone unseen. */
        if (!guard_watches_a_context())
            forget_allocations();
        guard_after_read(fd, buffer, (size_t)got);
        errno = error;
    }
    return got;
}

static ssize_t hooked_write(int fd, const void *buffer, size_t bytes)
{
    if (!guard_expects_reply(fd, bytes))
        return next.write(fd, buffer, bytes);
    struct reply reply;
    memmove(&reply, buffer, sizeof reply);
    store_finish_step(); /* whoever gets the reply may dump or read the image at once */
    guard_before_reply(&reply);
    return next.write(fd, &reply, sizeof reply);
}

static void run_command(enum command command, uint64_t argument)
{
    if (command == COMMAND_PREPARE)
        image_prepare(argument);
    else if (command == COMMAND_RELEASE)
        image_release_spare();
    else if (command == COMMAND_OFFER_SOCKET)
        offer_socket();
    else if (command == COMMAND_TAKE_FILE)
        take_file(argument, disk_is_open() ? NULL : disk_open);
    else if (command == COMMAND_DROP_FILE && !status->store.image_disk_bytes)
        disk_close();
    else if (command == COMMAND_SPILL && disk_is_open())
        store_spill();
    else if (command == COMMAND_VERIFY && disk_is_open())
        store_verify();
    else if (command == COMMAND_TAKE_COPY_FILE)
        take_file(argument, spill_open);
    else if (command == COMMAND_SAVE_IMAGE)
        take_file(argument, status->image_bytes ? store_save : NULL);
    else if (command == COMMAND_REPLACE_COPY_FILE)
        take_file(argument, spill_replace);
    else if ((command >= COMMAND_PARK && command <= COMMAND_SHRINK_COPY) ||
             command == COMMAND_WRITE_COPY)
        park_run(command, argument);
}

/* The service thread is back at its poll, so whatever it was asked to do is over. */
static void between_messages(void)
{
    store_finish_step();
    last_piece_read = NULL;
    restore_comes_next = status->image_bytes != 0;

    park_between_messages();
    if (!status->image_bytes && !status->park.parked_bytes)
        status->save.was_loaded = false;

    /* No CUDA call can be made while the process is locked. A park waits for the unlock. */
    enum command command = (enum command)status->command;
    if (guard_is_holding() && command != COMMAND_PARK && !status->park.parked_bytes)
        guard_hold(false); /* the park was called off */
    bool uses_cuda = command >= COMMAND_PARK && command <= COMMAND_SHRINK_COPY;
    if (command != COMMAND_NONE && !(uses_cuda && guard_sees_lock())) {
        run_command(command, status->command_bytes);
        status->command = COMMAND_NONE;
    }
    reserve_between_messages();
}

/* It is exported so that another copy of the helper can recognise it in libcuda's slot. */
EXPORTED int ckpttui_hooked_poll(struct pollfd *fds, nfds_t count, int timeout)
{
    if (timeout < 0 && on_service_thread()) {
        int error = errno;
        between_messages();
        errno = error;
    }
    return next.poll(fds, count, timeout);
}

/* The conditional makes the compiler check that a hook has the type of its function. */
#define HOOK_ROW(symbol, hook, fallback, need) \
    {#symbol, (void *)(true ? hook : fallback), &next.symbol, need, NULL},
static struct hook {
    const char *symbol;
    void *replacement;
    void *next; /* the address of its field in `next` */
    enum need need;
    void *_Atomic *slot;
} hooks[] = {HOOKS(HOOK_ROW)};

static struct hook *const poll_hook = &hooks[0];

static bool has_slots(enum need need)
{
    for (size_t i = 0; i < COUNT(hooks); i++)
        if (hooks[i].need == need && !hooks[i].slot)
            return false;
    return true;
}

/* Whatever was in the slot keeps getting the calls, unless that is the loader's stub for a symbol
 * that is not bound yet: calling the stub would overwrite the hook. */
static bool replace(const struct libcuda *libcuda, struct hook *hook, void *before)
{
    if (before != hook->replacement && !is_code(libcuda, before))
        memmove(hook->next, &before, sizeof before);
    return atomic_compare_exchange_strong(hook->slot, &before, hook->replacement);
}

/* An attach can come between the start of the service thread and libcuda's loading of the helper.
 * The copy that first gets its hook into poll's slot is the one that serves the process. */
bool hooks_claim(const struct libcuda *libcuda)
{
    for (size_t i = 0; i < COUNT(hooks); i++)
        hooks[i].slot = find_relocation(libcuda, hooks[i].symbol);
    while (has_slots(REQUIRED)) {
        void *before = *poll_hook->slot;
        Dl_info found;
        if (before == poll_hook->replacement)
            return true;
        if (dladdr(before, &found) && found.dli_sname &&
            strcmp(found.dli_sname, "ckpttui_hooked_poll") == 0)
            return false;
        if (replace(libcuda, poll_hook, before))
            return true;
    }
    return false;
}

bool hooks_allow_guard(void)
{
    return has_slots(FOR_GUARD);
}

void hooks_install(const struct libcuda *libcuda, bool with_guard)
{
    send_own_ioctls_to(send_to_driver);
    for (struct hook *hook = poll_hook + 1; hook < hooks + COUNT(hooks); hook++)
        if (hook->slot && (with_guard || hook->need != FOR_GUARD))
            while (!replace(libcuda, hook, *hook->slot))
                continue;
}

/* A service thread that has just started may be binding poll lazily while the hook goes in. The
 * loader then writes libc's function over the hook. */
static void restore_poll_hook(void)
{
    atomic_compare_exchange_strong(poll_hook->slot, &(void *){next.poll}, poll_hook->replacement);
}

void hooks_reset_in_child(void)
{
    last_piece_read = NULL;
    restore_comes_next = false;
}
