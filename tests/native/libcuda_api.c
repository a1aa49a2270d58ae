/* Stands in for libcuda.so.1: cuCheckpointProcess*, spoken over the pipes as NVIDIA's does. */
#include <dirent.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define NOT_INITIALIZED 3
#define OPERATING_SYSTEM 304

#ifndef MESSAGE_WORDS
#define MESSAGE_WORDS 516
#endif

typedef uint32_t message[MESSAGE_WORDS];

static int reopen(int pid, unsigned long fd, int mode)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%lu", pid, fd);
    return open(path, mode);
}

static unsigned long find_thread(int pid)
{
    char path[320];
    unsigned long value = 0;
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *tasks = opendir(path);
    for (struct dirent *task; tasks && !value && (task = readdir(tasks));) {
        snprintf(path, sizeof path, "/proc/%d/task/%s/comm", pid, task->d_name);
        FILE *name = task->d_name[0] == '.' ? NULL : fopen(path, "r");
        if (name && fscanf(name, "cuda0%10lx", &value) != 1)
            value = 0;
        if (name)
            fclose(name);
    }
    if (tasks)
        closedir(tasks);
    return value;
}

static int exchange(int out, const void *question, size_t bytes, int in, uint32_t answer[2])
{
    return write(out, question, bytes) == (ssize_t)bytes && read(in, answer, 8) == 8;
}

static int ask(int pid, const message question, int *state)
{
    unsigned long name = find_thread(pid);
    if (!name)
        return NOT_INITIALIZED;
    uint32_t answer[2] = {0};
    int fds[4] = {reopen(pid, name >> 22, O_WRONLY), reopen(pid, name & 0x3FFFFF, O_RDONLY)};
    int ok = exchange(fds[0], &(uint32_t){5}, 4, fds[1], answer);
    fds[2] = ok ? reopen(pid, answer[1], O_WRONLY) : -1;
    fds[3] = ok ? reopen(pid, answer[0], O_RDONLY) : -1;
    ok = ok && exchange(fds[2], (message){6}, sizeof(message), fds[3], answer) &&
         exchange(fds[2], question, sizeof(message), fds[3], answer);
    for (int i = 0; i < 4; i++)
        close(fds[i]);
    if (state)
        *state = (int)answer[1];
    return ok ? (int)answer[0] : OPERATING_SYSTEM;
}

struct restore_arguments {
    void *pairs;
    unsigned count;
};

int cuCheckpointProcessGetState(int pid, int *state) { return ask(pid, (message){1}, state); }
int cuCheckpointProcessLock(int pid, unsigned *ms) { return ask(pid, (message){2, 0, *ms}, 0); }
int cuCheckpointProcessCheckpoint(int pid, void *_) { return ask(pid, (message){2, 1}, 0); }
int cuCheckpointProcessUnlock(int pid, void *_) { return ask(pid, (message){2, 3}, 0); }

int cuCheckpointProcessRestore(int pid, struct restore_arguments *arguments)
{
    message question = {2, 2, 0, arguments->count};
    if (arguments->count)
        memcpy(question + 4, arguments->pairs, 32 * arguments->count);
    return ask(pid, question, 0);
}
