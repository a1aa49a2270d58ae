/* Keeps chunks of the image in a file, with direct I/O on several threads.
 *
 * The driver cannot be told that a memcpy has failed. So a chunk that cannot be written stays in
 * memory if there is room, and otherwise, like one that cannot be read, is tried again for ever.
 */
#include "store.h"

#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WORKERS 8
#define MOST_QUEUED 32 /* chunks */
#define LOOK_INTERVAL (MILLISECOND / 10)
#define RETRY_INTERVAL (500 * MILLISECOND)
#define NO_MORE_JOBS SIZE_MAX

static int file = -1;
static struct timespec written_at;
static _Atomic size_t kept_bytes; /* of the chunks that stay in memory */
static size_t first_in_use, end_in_use, read_ahead_end;
static bool is_verifying;

static struct {
    pthread_mutex_t mutex;
    sem_t available;
    size_t jobs[MOST_QUEUED + WORKERS], added, taken;
    _Atomic size_t unfinished;
    pthread_t workers[WORKERS];
    size_t worker_count;
} queue = {.mutex = PTHREAD_MUTEX_INITIALIZER};

/* Each round is reversible, so a change to any one word always changes the result. */
static uint64_t checksum(size_t index)
{
    const uint64_t *words = (const void *)chunk_start(index), odd = 0x9E3779B97F4A7C15;
    uint64_t lanes[4] = {index, 1, 2, 3};
    for (size_t at = 0; at < chunk_bytes(index) / sizeof *words; at += 4) {
        for (size_t lane = 0; lane < 4; lane++) {
            uint64_t mixed = (lanes[lane] ^ words[at + lane]) * odd;
            lanes[lane] = mixed ^ mixed >> 32;
        }
    }
    return ((lanes[0] * odd ^ lanes[1]) * odd ^ lanes[2]) * odd ^ lanes[3];
}

/* 0, or an errno. */
static int transfer(long call, size_t index)
{
    for (size_t done = 0; done < chunk_bytes(index);) {
        long moved = syscall(call, file, chunk_start(index) + done, chunk_bytes(index) - done,
                             index * CHUNK + done);
        if (moved <= 0)
            return moved ? errno : EBADMSG;
        done += (size_t)moved;
    }
    return 0;
}

static int read_and_check(size_t index)
{
    int error = transfer(SYS_pread64, index);
    return error ? error : checksum(index) == store.chunks[index].checksum ? 0 : EBADMSG;
}

static void wait_out(int error)
{
    status->disk_error = (uint64_t)error;
    status->stalled_threads++;
    pause_for(RETRY_INTERVAL);
    status->stalled_threads--;
}

static bool drop_memory(size_t index)
{
    return madvise(chunk_start(index), chunk_bytes(index), MADV_DONTNEED) == 0;
}

static bool keep_within(size_t index, uint64_t limit)
{
    if (atomic_fetch_add(&kept_bytes, chunk_bytes(index)) + chunk_bytes(index) <= limit)
        return true;
    kept_bytes -= chunk_bytes(index);
    return false;
}

static enum place write_out(size_t index)
{
    struct chunk *chunk = &store.chunks[index];
    if (is_zero(chunk_start(index), chunk_bytes(index)) && drop_memory(index)) {
        chunk->marks = 0;
        return UNDECIDED;
    }
    chunk->checksum = checksum(index);
    int error;
    while ((error = transfer(SYS_pwrite64, index))) {
        status->disk_error = (uint64_t)error;
        if (keep_within(index, status->ram_limit))
            return IN_MEMORY;
        wait_out(error);
    }
    status->image_disk_bytes += chunk_bytes(index);
    status->bytes_to_disk += chunk_bytes(index);
    drop_memory(index);
    return ON_DISK;
}

static enum place read_in(size_t index)
{
    int error;
    while ((error = read_and_check(index)) && !is_verifying)
        wait_out(error);
    if (!is_verifying)
        return ON_DISK_AND_IN_MEMORY;
    if (error)
        status->disk_error = (uint64_t)error;
    drop_memory(index);
    return ON_DISK;
}

static void do_job(size_t index)
{
    struct chunk *chunk = &store.chunks[index];
    chunk->place = chunk->place == LEAVING ? write_out(index) : read_in(index);
    queue.unfinished--;
}

static void *run_worker(void *unused)
{
    become_helper_thread();
    for (;;) {
        while (sem_wait(&queue.available) != 0)
            continue;
        pthread_mutex_lock(&queue.mutex);
        size_t index = queue.jobs[queue.taken++ % (MOST_QUEUED + WORKERS)];
        pthread_mutex_unlock(&queue.mutex);
        if (index == NO_MORE_JOBS)
            return unused;
        do_job(index);
    }
}

static void post(size_t index)
{
    pthread_mutex_lock(&queue.mutex);
    queue.jobs[queue.added++ % (MOST_QUEUED + WORKERS)] = index;
    pthread_mutex_unlock(&queue.mutex);
    sem_post(&queue.available);
}

/* Waits while the queue is full, which bounds the memory that is on its way. */
static void start_job(size_t index, enum place heading)
{
    if (!queue.worker_count) {
        sem_init(&queue.available, 0, 0);
        while (queue.worker_count < WORKERS &&
               start_thread(&queue.workers[queue.worker_count], run_worker, NULL))
            queue.worker_count++;
    }
    while (queue.unfinished >= MOST_QUEUED)
        pause_for(LOOK_INTERVAL);
    store.chunks[index].place = heading;
    queue.unfinished++;
    if (queue.worker_count)
        post(index);
    else
        do_job(index);
}

static void stop_workers(void)
{
    for (size_t i = 0; i < queue.worker_count; i++)
        post(NO_MORE_JOBS);
    while (queue.worker_count)
        pthread_join(queue.workers[--queue.worker_count], NULL);
}

/* The copy is done with this chunk, at least for now. */
static void leave(size_t index)
{
    struct chunk *chunk = &store.chunks[index];
    if (chunk->place == ON_DISK_AND_IN_MEMORY) {
        drop_memory(index);
        chunk->place = ON_DISK;
    } else if (chunk->place == UNDECIDED && has_memory(chunk)) {
        if (keep_within(index, status->ram_budget))
            chunk->place = IN_MEMORY;
        else
            start_job(index, LEAVING);
    }
}

static void move_to(const char *start, size_t bytes)
{
    size_t first = chunk_of(start), end = chunk_of(start + bytes - 1) + 1;
    for (size_t index = first_in_use; index < end_in_use; index++)
        if (index < first || index >= end)
            leave(index);
    first_in_use = first, end_in_use = end;
}

static void bring_in(size_t index)
{
    for (;; pause_for(LOOK_INTERVAL)) {
        enum place place = store.chunks[index].place;
        if (place == ON_DISK)
            start_job(index, COMING);
        else if (place != LEAVING && place != COMING)
            return;
    }
}

void disk_before_write(const char *start, size_t bytes)
{
    if (!disk_is_open())
        return;
    move_to(start, bytes);
    for (size_t index = first_in_use; index < end_in_use; index++) {
        bring_in(index);
        if (store.chunks[index].place == ON_DISK_AND_IN_MEMORY) { /* the file's copy goes stale */
            store.chunks[index].place = UNDECIDED;
            status->image_disk_bytes -= chunk_bytes(index);
        }
    }
}

void disk_before_read(const char *start, size_t bytes)
{
    if (!disk_is_open())
        return;
    move_to(start, bytes);
    /* Zeros pass quickly, so the read-ahead counts chunks of the file, however far off they are. */
    size_t waiting = 0;
    for (size_t index = first_in_use; index < read_ahead_end; index++)
        waiting += store.chunks[index].place >= COMING;
    if (read_ahead_end < first_in_use)
        read_ahead_end = first_in_use;
    for (; read_ahead_end < store.chunk_count && waiting < MOST_QUEUED; read_ahead_end++) {
        if (store.chunks[read_ahead_end].place == ON_DISK) {
            start_job(read_ahead_end, COMING);
            waiting++;
        }
    }
    for (size_t index = first_in_use; index < end_in_use; index++)
        bring_in(index);
}

/* The file was given room for the worst case. */
static void free_unused_space(void)
{
    for (size_t index = 0, run = 0; index <= store.chunk_count; index++) {
        bool is_end = index == store.chunk_count;
        if (!is_end && store.chunks[index].place != ON_DISK) {
            run++;
            continue;
        }
        if (run)
            syscall(SYS_fallocate, file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                    (index - run) * CHUNK, run * CHUNK);
        run = 0;
    }
    syscall(SYS_ftruncate, file, store.bytes);
}

static struct timespec modified_at(void)
{
    struct stat found = {0};
    syscall(SYS_fstat, file, &found);
    return found.st_mtim;
}

void disk_finish(bool place_all)
{
    if (!disk_is_open() || !store.chunks || !(place_all || end_in_use))
        return;
    stop_workers();
    kept_bytes = 0;
    for (size_t index = 0; index < store.chunk_count; index++)
        kept_bytes += store.chunks[index].place == IN_MEMORY ? chunk_bytes(index) : 0;
    for (size_t index = 0; index < store.chunk_count; index++)
        leave(index);
    stop_workers();
    first_in_use = end_in_use = read_ahead_end = 0;
    if (!place_all)
        return;
    free_unused_space();
    /* A direct write can still sit in the device's cache, where its error would come too late. */
    if (syscall(SYS_fdatasync, file) != 0)
        status->disk_error = (uint64_t)errno;
    written_at = modified_at();
    if (!status->image_disk_bytes)
        disk_close();
}

/* Reading everything twice would halve the speed, so only a file that was changed is checked
 * before the restore. Other damage shows when the restore gets to it. */
void disk_verify(void)
{
    struct timespec modified = modified_at();
    status->disk_error = 0;
    if (modified.tv_sec == written_at.tv_sec && modified.tv_nsec == written_at.tv_nsec)
        return;
    is_verifying = true;
    for (size_t index = 0; index < store.chunk_count; index++)
        if (store.chunks[index].place == ON_DISK)
            start_job(index, COMING);
    stop_workers();
    is_verifying = false;
}

bool disk_is_open(void)
{
    return file >= 0;
}

void disk_open(int fd)
{
    file = fd;
    kept_bytes = 0;
    status->file_fd = (uint64_t)fd;
}

static void *run_closer(void *fd)
{
    become_helper_thread();
    close((int)(intptr_t)fd);
    status->busy_threads--;
    return NULL;
}

void disk_close(void)
{
    if (!disk_is_open())
        return;
    stop_workers();
    /* Freeing a large file's blocks can take seconds, which the process need not wait for. */
    pthread_t closer;
    status->busy_threads++;
    if (start_thread(&closer, run_closer, (void *)(intptr_t)file)) {
        pthread_detach(closer);
        file = -1;
    } else {
        status->busy_threads--;
    }
    disk_forget();
    status->file_fd = status->image_disk_bytes = 0;
}

/* Also run in a forked child, whose copy of the fd would keep the file after the process's end. */
void disk_forget(void)
{
    if (disk_is_open())
        close(file);
    file = -1;
    queue.worker_count = queue.unfinished = 0;
    first_in_use = end_in_use = read_ahead_end = 0;
}
