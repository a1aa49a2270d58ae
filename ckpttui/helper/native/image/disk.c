/* Keeps chunks of the images in one file, with direct I/O on several threads.
 *
 * The driver cannot be told that a memcpy has failed. So a chunk that cannot be written stays in
 * memory if there is room, and otherwise, like one that cannot be read, is tried again for ever.
 */
#include "image.h"

#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WORKERS 8
#define MOST_QUEUED 32 /* chunks */
#define POLL_INTERVAL (MILLISECOND / 10)
#define RETRY_INTERVAL (500 * MILLISECOND)

#define FOR_EACH_CHUNK(store, index, stores, count)                         \
    for (struct store *store = stores; store < stores + count; store++) \
        for (size_t index = 0; index < store->chunk_count; index++)

/* A chunk on its way from the file to the GPU. */
struct reading {
    size_t index;
    char *buffer;
    _Atomic bool is_done;
};

struct job {
    struct store *store; /* NULL tells a worker to end */
    size_t index;
    struct reading *reading; /* NULL if the chunk is to be written */
};

static int file = -1;
static struct timespec synced_at; /* the file's modification time when it was last synced */
static _Atomic size_t kept_bytes; /* of the chunks that stay in memory */
static _Atomic int write_error;   /* the reason why some chunk stayed in memory in this step */
static bool is_verifying;

static struct {
    pthread_mutex_t mutex;
    sem_t available;
    struct job jobs[MOST_QUEUED + WORKERS];
    size_t added, taken;
    _Atomic size_t unfinished;
    pthread_t workers[WORKERS];
    size_t worker_count;
} queue = {.mutex = PTHREAD_MUTEX_INITIALIZER};

/* The chunks that are read ahead of the driver's copy, oldest first. They go to buffers that are
 * used again and again, because faulting in the image's own pages takes longer than the reading. */
static struct {
    struct store *store;
    struct reading readings[MOST_QUEUED];
    size_t begun, ended;
    size_t next_index;
    char *buffers;
} ahead;

/* Each round is reversible, so a change to any one word always changes the result. */
static uint64_t checksum(const struct store *store, size_t index, const char *start)
{
    const uint64_t *words = (const void *)start, odd = 0x9E3779B97F4A7C15;
    uint64_t lanes[4] = {index, 1, 2, 3};
    size_t count = chunk_bytes(store, index) / sizeof *words;
    for (size_t at = 0; at < count; at += 4) {
        for (size_t lane = 0; lane < 4; lane++) {
            uint64_t mixed = (lanes[lane] ^ words[at + lane]) * odd;
            lanes[lane] = mixed ^ mixed >> 32;
        }
    }
    return ((lanes[0] * odd ^ lanes[1]) * odd ^ lanes[2]) * odd ^ lanes[3];
}

/* Returns 0, or an errno. */
static int transfer(long call, const struct store *store, size_t index, char *start)
{
    return store->packings ? transfer_packed(call, file, start, &store->packings[index])
                           : transfer_bytes(call, file, start, chunk_bytes(store, index),
                                            store->file_offset + index * CHUNK);
}

static int read_and_check(const struct store *store, size_t index, char *to)
{
    if (store->packings && store->packings[index].bytes < chunk_bytes(store, index))
        memset(to, 0, chunk_bytes(store, index));
    int error = transfer(SYS_pread64, store, index, to);
    if (!error && checksum(store, index, to) != store->chunks[index].checksum)
        return EBADMSG;
    return error;
}

static void wait_before_retry(int error)
{
    status->store.disk_error = (uint64_t)error;
    status->save.is_damaged |= error == EBADMSG && status->save.was_loaded;
    status->store.stalled_threads++;
    pause_for(RETRY_INTERVAL);
    status->store.stalled_threads--;
}

static bool drop_memory(const struct store *store, size_t index)
{
    return madvise(chunk_start(store, index), chunk_bytes(store, index), MADV_DONTNEED) == 0;
}

static bool keep_within(size_t bytes, uint64_t limit)
{
    if (atomic_fetch_add(&kept_bytes, bytes) + bytes <= limit)
        return true;
    kept_bytes -= bytes;
    return false;
}

static enum place write_out(struct store *store, size_t index)
{
    struct chunk *chunk = &store->chunks[index];
    size_t bytes = chunk_bytes(store, index);
    if (is_zero(chunk_start(store, index), bytes) && drop_memory(store, index)) {
        chunk->marks = 0;
        return UNDECIDED;
    }
    chunk->checksum = checksum(store, index, chunk_start(store, index));
    int error;
    while ((error = transfer(SYS_pwrite64, store, index, chunk_start(store, index)))) {
        if (keep_within(bytes, status->store.ram_limit)) {
            write_error = error;
            return IN_MEMORY;
        }
        wait_before_retry(error);
    }
    status->store.image_disk_bytes += bytes;
    status->store.bytes_to_disk += bytes;
    drop_memory(store, index);
    return ON_DISK;
}

static void read_in(struct store *store, size_t index, char *to)
{
    int error;
    while ((error = read_and_check(store, index, to)) && !is_verifying)
        wait_before_retry(error);
    if (error)
        status->store.disk_error = (uint64_t)error;
}

static void do_job(struct job job)
{
    if (job.reading) {
        read_in(job.store, job.index, job.reading->buffer);
        job.reading->is_done = true;
    } else {
        job.store->chunks[job.index].place = write_out(job.store, job.index);
    }
    queue.unfinished--;
}

static void *run_worker(void *unused)
{
    become_helper_thread();
    for (;;) {
        while (sem_wait(&queue.available) != 0)
            continue;
        pthread_mutex_lock(&queue.mutex);
        struct job job = queue.jobs[queue.taken++ % COUNT(queue.jobs)];
        pthread_mutex_unlock(&queue.mutex);
        if (!job.store)
            return unused;
        do_job(job);
    }
}

static void post(struct job job)
{
    pthread_mutex_lock(&queue.mutex);
    queue.jobs[queue.added++ % COUNT(queue.jobs)] = job;
    pthread_mutex_unlock(&queue.mutex);
    sem_post(&queue.available);
}

/* Waits while the queue is full, which bounds the memory that is on its way. */
static void start_job(struct job job)
{
    if (!queue.worker_count) {
        sem_init(&queue.available, 0, 0);
        while (queue.worker_count < WORKERS &&
               start_thread(&queue.workers[queue.worker_count], run_worker, NULL))
            queue.worker_count++;
    }
    while (queue.unfinished >= MOST_QUEUED)
        pause_for(POLL_INTERVAL);
    queue.unfinished++;
    (queue.worker_count ? post : do_job)(job);
}

/* Without room for the buffers, as under a limit on addresses, the image's own pages serve. */
static void begin_reading(size_t index)
{
    if (!ahead.buffers) {
        ahead.buffers = mmap(NULL, MOST_QUEUED * CHUNK, PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (ahead.buffers != MAP_FAILED)
            madvise(ahead.buffers, MOST_QUEUED * CHUNK, MADV_HUGEPAGE);
    }
    size_t slot = ahead.begun++ % MOST_QUEUED;
    struct reading *reading = &ahead.readings[slot];
    reading->index = index;
    reading->buffer = ahead.buffers == MAP_FAILED ? chunk_start(ahead.store, index)
                                                  : ahead.buffers + slot * CHUNK;
    reading->is_done = false;
    start_job((struct job){ahead.store, index, reading});
}

/* Zeros pass quickly, so this counts chunks of the file, however far off they are. */
static void read_ahead(void)
{
    while (ahead.next_index < ahead.store->chunk_count && ahead.begun - ahead.ended < MOST_QUEUED)
        if (ahead.store->chunks[ahead.next_index++].place == ON_DISK)
            begin_reading(ahead.next_index - 1);
}

static struct reading *oldest_reading(void)
{
    return ahead.ended < ahead.begun ? &ahead.readings[ahead.ended % MOST_QUEUED] : NULL;
}

static void await_reading(const struct reading *reading)
{
    while (!reading->is_done)
        pause_for(POLL_INTERVAL);
}

static void end_readings_before(size_t index)
{
    for (struct reading *each; (each = oldest_reading()) && each->index < index; ahead.ended++) {
        await_reading(each);
        if (ahead.buffers == MAP_FAILED)
            drop_memory(ahead.store, each->index);
    }
}

static void end_readings(void)
{
    end_readings_before(SIZE_MAX);
    ahead.store = NULL;
}

static void stop_workers(void)
{
    end_readings();
    if (ahead.buffers && ahead.buffers != MAP_FAILED)
        munmap(ahead.buffers, MOST_QUEUED * CHUNK);
    ahead.buffers = NULL;
    for (size_t i = 0; i < queue.worker_count; i++)
        post((struct job){0});
    while (queue.worker_count)
        pthread_join(queue.workers[--queue.worker_count], NULL);
}

/* Writes out a chunk that the copy has left, unless the budget has room for it. */
static void evict(struct store *store, size_t index)
{
    struct chunk *chunk = &store->chunks[index];
    if (chunk->place != UNDECIDED || !has_memory(chunk))
        return;
    if (status->save.holds_image ||
        keep_within(chunk_bytes(store, index), status->store.ram_budget)) {
        chunk->place = IN_MEMORY;
    } else {
        chunk->place = WRITING;
        start_job((struct job){store, index, NULL});
    }
}

static void set_chunks_in_use(struct store *store, const char *start, size_t bytes)
{
    size_t first = chunk_of(store, start), end = chunk_of(store, start + bytes - 1) + 1;
    for (size_t index = store->first_in_use; index < store->end_in_use; index++)
        if (index < first || index >= end)
            evict(store, index);
    store->first_in_use = first, store->end_in_use = end;
}

static bool is_on_disk(const struct store *store, size_t index)
{
    while (store->chunks[index].place == WRITING)
        pause_for(POLL_INTERVAL);
    return store->chunks[index].place == ON_DISK;
}

static void load(struct store *store, size_t index)
{
    if (is_on_disk(store, index))
        read_in(store, index, chunk_start(store, index));
}

/* Stops counting on the file's copy of a chunk, if it has one. No job may be under way on it. */
static void discard_file_copy(struct store *store, size_t index, enum place place)
{
    if (store->chunks[index].place == ON_DISK) {
        store->chunks[index].place = place;
        status->store.image_disk_bytes -=
            store->packings ? store->packings[index].bytes : chunk_bytes(store, index);
    }
}

/* The mapping of an image is the last point at which the driver accepts a failure. */
bool disk_has_room(size_t end_offset)
{
    uint64_t in_file = soft_limit(RLIMIT_FSIZE) / CHUNK * CHUNK;
    /* The budget is filled first, and the offsets of those chunks stay unused in the file. */
    uint64_t budget = status->store.ram_budget, limit = status->store.ram_limit;
    uint64_t placed = in_file > budget ? in_file : budget;
    if (!disk_is_open() || end_offset <= placed || budget + (end_offset - placed) <= limit)
        return true;
    status->store.disk_error = EFBIG;
    return false;
}

void disk_before_write(struct store *store, const char *start, size_t bytes)
{
    if (!disk_is_open())
        return;
    end_readings();
    set_chunks_in_use(store, start, bytes);
    for (size_t index = store->first_in_use; index < store->end_in_use; index++) {
        load(store, index);
        discard_file_copy(store, index, UNDECIDED);
    }
}

const char *disk_read(struct store *store, const char *start, size_t *bytes)
{
    if (!disk_is_open())
        return start;
    size_t index = chunk_of(store, start), end = index + 1;
    bool needs_file = is_on_disk(store, index);
    end_readings_before(index);
    struct reading *reading = oldest_reading();
    if (store != ahead.store || ahead.next_index < index ||
        (needs_file && !(reading && reading->index == index))) {
        end_readings();
        ahead.store = store, ahead.next_index = index;
    }
    read_ahead();
    while (!needs_file && chunk_start(store, end) < start + *bytes && !is_on_disk(store, end))
        end++;
    if (chunk_start(store, end) < start + *bytes)
        *bytes = (size_t)(chunk_start(store, end) - start);
    if (!needs_file)
        return start;
    uint64_t began = now();
    await_reading(reading = oldest_reading());
    status->disk_waiting_time += now() - began;
    return reading->buffer + (start - chunk_start(store, index));
}

void disk_remove(struct store *store, const char *discarded, size_t bytes)
{
    if (!disk_is_open())
        return;
    stop_workers();
    for (size_t index = 0; index < store->chunk_count; index++) {
        const char *start = chunk_start(store, index);
        if (start < discarded || start + chunk_bytes(store, index) > discarded + bytes)
            load(store, index);
        discard_file_copy(store, index, UNDECIDED);
    }
}

static struct stat file_status(void)
{
    struct stat found = {0};
    syscall(SYS_fstat, file, &found);
    return found;
}

static void punch_hole(size_t start, size_t end)
{
    if (start < end)
        syscall(SYS_fallocate, file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start,
                end - start);
}

/* The file was given room for the worst case. It is only ever shortened here, because making it
 * longer is subject to the process's file size limit. */
static void free_unused_space(struct store *stores, size_t count)
{
    size_t used_end = 0, end = stores[count - 1].file_offset + stores[count - 1].bytes;
    FOR_EACH_CHUNK(store, index, stores, count) {
        if (store->chunks[index].place == ON_DISK) {
            punch_hole(used_end, store->file_offset + index * CHUNK);
            used_end = store->file_offset + (index + 1) * CHUNK;
        }
    }
    punch_hole(used_end, round_up(end, CHUNK));
    if (end < (size_t)file_status().st_size)
        syscall(SYS_ftruncate, file, end);
}

/* Reads back what memory has room for, while the device may still have it in its cache. */
static void recover_from_failed_sync(struct store *stores, size_t count)
{
    FOR_EACH_CHUNK(store, index, stores, count) {
        if (store->chunks[index].place != ON_DISK ||
            !keep_within(chunk_bytes(store, index), status->store.ram_limit))
            continue;
        if (read_and_check(store, index, chunk_start(store, index)) == 0)
            discard_file_copy(store, index, IN_MEMORY);
        else
            drop_memory(store, index);
    }
}

/* A direct write can still sit in the device's cache, where its error would come too late. */
static void sync_file(struct store *stores, size_t count)
{
    int error = syscall(SYS_fdatasync, file) == 0 ? 0 : errno;
    if (error)
        recover_from_failed_sync(stores, count);
    synced_at = error ? (struct timespec){0} : file_status().st_mtim;
    status->sync_failed = error != 0;
    status->store.disk_error = (uint64_t)(error ? error : write_error);
    write_error = 0;
}

void disk_finish(struct store *stores, size_t count, bool place_all)
{
    bool was_used = place_all;
    stop_workers();
    for (size_t i = 0; i < count; i++) {
        was_used |= stores[i].end_in_use > 0;
        stores[i].first_in_use = stores[i].end_in_use = 0;
    }
    if (!disk_is_open() || !count || !was_used)
        return;
    kept_bytes = 0;
    FOR_EACH_CHUNK(store, index, stores, count)
        kept_bytes += store->chunks[index].place == IN_MEMORY ? chunk_bytes(store, index) : 0;
    FOR_EACH_CHUNK(store, index, stores, count)
        evict(store, index);
    stop_workers();
    if (!place_all || status->save.holds_image)
        return;
    free_unused_space(stores, count);
    sync_file(stores, count);
    if (!status->store.image_disk_bytes)
        disk_close();
}

/* Reading everything twice would halve the speed, so only a file that was changed, or could not be
 * synced, is checked before the restore. Other damage shows when the restore gets to it. */
void disk_verify(struct store *stores, size_t count)
{
    struct timespec modified = file_status().st_mtim;
    status->store.disk_error = 0;
    if (status->save.holds_image ||
        (modified.tv_sec == synced_at.tv_sec && modified.tv_nsec == synced_at.tv_nsec))
        return;
    is_verifying = true;
    FOR_EACH_CHUNK(store, index, stores, count)
        disk_read(store, chunk_start(store, index), &(size_t){1});
    stop_workers();
    is_verifying = false;
}

struct saving {
    int fd;
    struct store *store;
    _Atomic size_t next;
    _Atomic uint64_t file_end;
    _Atomic int error;
};

static int save_chunk(struct saving *saving, size_t index)
{
    struct store *store = saving->store;
    struct packing *packing = &store->next_packings[index];
    char *start = chunk_start(store, index);
    int error = is_on_disk(store, index) ? read_and_check(store, index, start) : 0;
    if (!error) {
        store->chunks[index].checksum = checksum(store, index, start);
        pack(start, chunk_bytes(store, index), &saving->file_end, packing);
        error = transfer_packed(SYS_pwrite64, saving->fd, start, packing);
        status->store.bytes_to_disk += packing->bytes;
    }
    if (is_on_disk(store, index))
        drop_memory(store, index);
    return error;
}

static void save_chunks(void *argument)
{
    struct saving *saving = argument;
    for (size_t index; !saving->error && (index = saving->next++) < saving->store->chunk_count;) {
        const struct chunk *chunk = &saving->store->chunks[index];
        int error = has_memory(chunk) || chunk->place == ON_DISK ? save_chunk(saving, index) : 0;
        if (error)
            saving->error = error;
    }
}

static void use_next_packings(struct store *store)
{
    free(store->packings);
    store->packings = store->next_packings;
    store->next_packings = NULL;
    store->is_sparse = true;
    for (size_t index = 0; index < store->chunk_count; index++) {
        struct chunk *chunk = &store->chunks[index];
        if (has_memory(chunk))
            drop_memory(store, index);
        chunk->place = store->packings[index].bytes ? ON_DISK : UNDECIDED;
        chunk->marks = chunk->place == ON_DISK ? MARK_DATA : 0;
        status->store.image_disk_bytes += store->packings[index].bytes;
    }
}

void disk_save(int fd, struct store *stores, size_t count)
{
    struct saving saving = {.fd = fd};
    for (struct store *store = stores; store < stores + count && !saving.error; store++) {
        saving.store = store;
        saving.next = 0;
        if ((store->next_packings = calloc(store->chunk_count + 1, sizeof *store->packings)))
            on_every_cpu(save_chunks, &saving);
        else
            saving.error = ENOMEM;
    }
    if (!saving.error && syscall(SYS_fdatasync, fd) != 0)
        saving.error = errno;
    status->store.disk_error = (uint64_t)saving.error;
    if (saving.error) {
        close(fd);
    } else {
        if (disk_is_open()) /* at once, since CRIU must not find it */
            close(file);
        disk_open(fd);
        status->store.image_disk_bytes = status->sync_failed = 0;
        status->save.holds_image = true;
    }
    for (struct store *store = stores; store < stores + count; store++) {
        if (!saving.error && store->chunks)
            use_next_packings(store);
        free(store->next_packings);
        store->next_packings = NULL;
    }
}

bool disk_is_open(void)
{
    return file >= 0;
}

void disk_open(int fd)
{
    file = fd;
    kept_bytes = write_error = 0;
    status->store.file_fd = (uint64_t)fd;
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
    } else {
        status->busy_threads--;
        close(file);
    }
    file = -1;
    status->store.file_fd = status->store.image_disk_bytes = status->sync_failed = 0;
    status->save.holds_image = false;
}

/* The child's copy of the fd would keep the file after the process has ended. */
void disk_reset_in_child(void)
{
    if (disk_is_open())
        close(file);
    file = -1;
    ahead = (__typeof__(ahead)){0};
    queue = (__typeof__(queue)){.mutex = PTHREAD_MUTEX_INITIALIZER};
}
