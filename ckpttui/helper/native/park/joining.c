/* Makes a sliced allocation one object again, for a call that hands that object on. */
#include "park.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <string.h>
#include <sys/vfs.h>

#define HOST_RESERVE (256 * MIB)
#define DISK_RESERVE (256 * MIB)

static const struct allocation *joined;

static bool is_part_of_it(const struct slice *slice)
{
    return slice->allocation == joined;
}

static uint64_t bytes_after(const char *path, const char *label)
{
    char text[4096] = "";
    const char *at = read_at(path, text, sizeof text - 1, 0) ? strstr(text, label) : NULL;
    if (!at)
        return 0;
    at += strlen(label);
    at += strspn(at, " \t");
    return parse_number(&at) * KIB;
}

static uint64_t less(uint64_t bytes, uint64_t taken)
{
    return bytes > taken ? bytes - taken : 0;
}

/* The sharer that wanted the slices may have gone, so nobody can be asked for host memory. */
static uint64_t host_room(void)
{
    uint64_t room = less(bytes_after("/proc/meminfo", "MemAvailable:"), HOST_RESERVE);
    uint64_t under_limit =
        less(status->copy.memory_ceiling, bytes_after("/proc/self/status", "RssAnon:"));
    return status->copy.memory_ceiling && under_limit < room ? under_limit : room;
}

/* In a container the directory is another than the sharer's, and may be host memory itself. */
static uint64_t disk_room(int fd)
{
    struct statfs disk;
    if (fstatfs(fd, &disk) != 0 || disk.f_type == TMPFS_MAGIC || disk.f_type == RAMFS_MAGIC)
        return 0;
    return at_most(less(disk.f_bavail * (uint64_t)disk.f_bsize, DISK_RESERVE),
                   soft_limit(RLIMIT_FSIZE));
}

/* Each of ckpttui's commands sets these limits again. Returns whether it has opened the file. */
static bool set_own_limits(void)
{
    char directory[PATH_BYTES] = "";
    memmove(directory, status->spill_directory, sizeof directory - 1);
    int fd = spill_is_open() ? -1 : open(directory, O_TMPFILE | O_RDWR | O_DIRECT | O_CLOEXEC, 0600);
    if (fd >= 0)
        spill_open(fd);
    status->park.host_limit = status->park.copy_bytes + host_room();
    status->copy.disk_limit =
        status->copy.disk_bytes + (spill_is_open() ? disk_room((int)status->copy.copy_fd) : 0);
    status->copy.keep_bytes = UINT64_MAX;
    status->copy.has_answered = true;
    return fd >= 0;
}

/* It had this room a moment ago, so it waits for as long as another process has it. */
static bool bring_back_whenever(struct slice_list list)
{
    const struct problem before = problem;
    for (;; pause_for(10 * MILLISECOND)) {
        problem.result = PARK_DONE;
        size_t parked = 0;
        for (size_t i = 0; i < list.count; i++)
            if (is_parked(list.items[i]))
                list.items[parked++] = list.items[i];
        list.count = parked;
        if (bring_back(list, 0, false) || problem.result != PARK_NO_ROOM)
            break;
        status->waiting_bytes = list.items[0]->bytes;
    }
    status->waiting_bytes = 0;
    bool done = problem.result == PARK_DONE;
    problem = before.result == PARK_DONE ? problem : before;
    return done;
}

/* Memory that was never mapped holds nothing. */
static bool join_unused(struct allocation *allocation)
{
    lock_records();
    free_slices(allocation);
    divide(allocation, 0);
    while (redo_slice(allocation->slices) == STATUS_NO_MEMORY)
        pause_for(10 * MILLISECOND);
    bool done = !allocation->slices->lacks_memory;
    unlock_records(true);
    return done || fail(PARK_NOT_NOW, "the driver did not allocate again");
}

bool make_whole(struct allocation *allocation)
{
    if (!allocation->was_mapped)
        return join_unused(allocation);
    if (!is_parkable(allocation->slices))
        return fail(PARK_NOT_NOW, "the allocation is not mapped exactly once, and writable");
    uint64_t copy_before = status->park.copy_bytes;
    bool has_own_file = !is_in_trial && set_own_limits();
    struct slice_list list;
    joined = allocation;
    bool done = list_slices(is_part_of_it, &list) && survey(list) && copy_out(list, true);
    if (done) {
        lock_records();
        divide(allocation, 0);
        unlock_records(false);
        list.items[0] = allocation->slices;
        list.count = 1;
    }
    bool is_back = bring_back_whenever(list);
    if (is_back)
        discard_pages(allocation);
    end_listing();
    host_copy_shrink(copy_before, false);
    if (has_own_file)
        spill_close_if_empty();
    return done && is_back;
}
