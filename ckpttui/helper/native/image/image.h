/* Maps the driver's images, copies to and from them, and keeps their bytes in memory or on disk.
 *
 * An image keeps the addresses that the driver expects, and is managed in chunks of one huge page.
 * The files are declared below from the lowest layer up, and each calls only those before it.
 * Unless a comment says otherwise, only the service thread calls these functions.
 */
#ifndef CKPTTUI_IMAGE_H
#define CKPTTUI_IMAGE_H

#include "../core/core.h"

#define CHUNK HUGE_PAGE

enum mark {
    MARK_STAGING = 1 << 0, /* a thread has begun to fault it in */
    MARK_STAGED = 1 << 1,
    MARK_DATA = 1 << 2,
    MARK_ZEROS = 1 << 3,   /* some of what was copied to it was zero */
    MARK_REACHED = 1 << 4, /* the copy has come to it, so it is too late to stage it */
    MARKS_OF_MEMORY = MARK_STAGING | MARK_STAGED | MARK_DATA,
};

enum place { UNDECIDED, IN_MEMORY, WRITING, ON_DISK };

struct chunk {
    _Atomic unsigned char marks;
    _Atomic unsigned char place;
    uint64_t checksum;
};

/* Where a chunk is in a save's file. */
struct packing {
    uint64_t offset, bytes;
    uint64_t pages[CHUNK / SMALL_PAGE / 64]; /* a bit for each page that is stored */
};

/* Where the bytes of one image are. A store that is not in use has no chunks. */
struct store {
    char *base;
    size_t bytes; /* in whole pages */
    size_t file_offset;
    struct chunk *chunks;
    struct packing *packings; /* one for each chunk, if the file is a save's */
    struct packing *next_packings; /* those of a save that is being written */
    size_t chunk_count;
    size_t staged_bytes; /* those that had memory before the copy began */
    bool is_sparse;
    bool is_at_fixed_address;
    bool takes_small_pages; /* from now on, so that it has memory only for its data */

    /* The service thread changes these with each piece, so they have their own cache line. */
    _Alignas(2 * CACHE_LINE) bool was_read;
    size_t data_run; /* chunks that held data, without a break, up to the latest piece */
    size_t first_in_use, end_in_use;

    _Alignas(2 * CACHE_LINE) _Atomic size_t next_to_stage;
    _Atomic size_t staging_end;
    _Atomic size_t chunks_given_memory;
};

static inline size_t chunk_of(const struct store *store, const char *address)
{
    return (size_t)(address - store->base) / CHUNK;
}

static inline char *chunk_start(const struct store *store, size_t index)
{
    return store->base + index * CHUNK;
}

static inline size_t chunk_bytes(const struct store *store, size_t index)
{
    return index + 1 < store->chunk_count ? CHUNK : store->bytes - index * CHUNK;
}

static inline bool has_memory(const struct chunk *chunk)
{
    return chunk->marks & MARKS_OF_MEMORY;
}

static inline size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}

/* kernels.c. Any thread may copy. */

/* Threads that also stage are limited by their cores, and have no time to flush cache lines. */
enum direction { TO_HOST, TO_GPU, TO_HOST_WHILE_STAGING };
typedef void copier(char *to, const char *from, size_t bytes);

void choose_kernels(size_t threads);
void stream_copy(char *to, const char *from, size_t bytes, enum direction direction);
bool is_zero(const char *bytes, size_t count);
/* Takes lines that were only read out of this core's caches, as stream_copy() does. */
void release_lines(const char *start, size_t bytes);

/* sparse.c. The copy threads call the first two. */

bool stage_one_ahead(struct store *store);
void copy_unless_zero(struct store *store, char *to, const char *from, size_t bytes, copier *copy);
void stop_staging_chunk(struct store *store, size_t index);
void plan_staging(struct store *store, size_t last_chunk, size_t piece_bytes, size_t most_chunks);
/* Gives back whatever holds only zeros, and returns the bytes that are still in memory. */
size_t release_zeros(struct store *store);

/* packing.c. Any thread may call these. */

/* `call` is SYS_pread64 or SYS_pwrite64. Each returns 0, or an errno. */
int transfer_bytes(long call, int fd, char *start, size_t bytes, uint64_t offset);
int transfer_packed(long call, int fd, char *start, const struct packing *packing);
/* Finds the pages that are not zero, and takes room for them at the end of the file. */
void pack(const char *start, size_t bytes, _Atomic uint64_t *file_end, struct packing *packing);

/* disk.c */

bool disk_is_open(void);
void disk_open(int fd);
void disk_close(void);
void disk_reset_in_child(void);
/* False if images that end at this offset would fit neither in the file nor in memory. */
bool disk_has_room(size_t end_offset);
/* Makes these addresses ready to be written, and evicts the chunks that the copy has left. */
void disk_before_write(struct store *store, const char *start, size_t bytes);
/* Returns where the bytes at `start` can be read until the next call, and lowers `bytes` to the
 * number that are there. */
const char *disk_read(struct store *store, const char *start, size_t *bytes);
/* Takes the store out of the file. What lies outside the given range is read back first. */
void disk_remove(struct store *store, const char *discarded, size_t bytes);
/* Ends the I/O of a step. With `place_all`, every chunk beyond the budget goes to the file. */
void disk_finish(struct store *stores, size_t count, bool place_all);
void disk_verify(struct store *stores, size_t count);
/* Moves every chunk to this file, which is then only read. On a failure nothing has changed. */
void disk_save(int fd, struct store *stores, size_t count);

/* handover.c */

void offer_socket(void);
/* `keep` gets the fd. It is NULL if no file is wanted. */
void take_file(uint64_t pid_and_fd, void (*keep)(int fd));

/* copy.c */

#define SMALLEST_PIECE (256 * KIB) /* a shorter copy is not worth dividing among threads */

/* With `sparse`, which is the store that holds `to`, zeros are left out. */
void copy_piece(char *to, const char *from, size_t bytes, enum direction direction,
                struct store *sparse);
void copy_finish(void);
void copy_reset_in_child(void);

/* store.c */

/* The store of an image that overlaps these addresses, or NULL. Any thread may ask. */
struct store *store_find(const void *address, size_t bytes);
/* The first `staged_bytes` have memory already. NULL if the image cannot be taken on. */
struct store *store_open(char *base, size_t bytes, size_t staged_bytes, bool sparse);
/* Closes every store that overlaps these addresses. Their other bytes stay in memory. */
void store_close_range(const char *address, size_t bytes);
void store_write(struct store *store, char *to, const char *from, size_t bytes);
void store_read(struct store *store, char *to, const char *from, size_t bytes);
/* Ends the copy of a step, gives back what holds only zeros, and publishes the sizes. */
void store_finish_step(void);
void store_spill(void);
void store_verify(void);
void store_save(int fd);
void store_reset_in_child(void);

/* mapping.c */

void *image_map(void *address, size_t bytes, int flags);
int image_unmap(void *address, size_t bytes);
void image_prepare(size_t bytes);
void image_release_spare(void);
void image_reset_in_child(void);

#endif
