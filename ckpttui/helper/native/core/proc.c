/* Reads what /proc says of this process's own threads. */
#include "core.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool read_at(const char *path, void *buffer, size_t bytes, uint64_t offset)
{
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return false;
    ssize_t got = pread(fd, buffer, bytes, (off_t)offset);
    close(fd);
    return got > 0;
}

bool read_task_file(pid_t thread, const char *file, char *text, size_t bytes)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/self/task/%d/%s", (int)thread, file);
    return read_at(path, text, bytes - 1, 0);
}

char thread_state(pid_t thread)
{
    char text[64] = "";
    const char *name_end =
        read_task_file(thread, "stat", text, sizeof text) ? strrchr(text, ')') : NULL;
    return name_end ? name_end[2] : 0;
}
