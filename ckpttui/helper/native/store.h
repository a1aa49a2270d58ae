/* Where the image's bytes live: in memory, on disk or, for zeros, nowhere.
 *
 * The image keeps the addresses that the driver expects, and is looked after in chunks of one huge
 * page. sparse.c gives memory only to chunks that hold data. disk.c moves chunks to the same
 * offsets of a file, and brings each back just before the driver's memcpy needs it.
 */
#ifndef CKPTTUI_STORE_H
#define CKPTTUI_STORE_H

#include "helper.h"

#define CHUNK HUGE_PAGE

enum mark {
    MARK_STAGING = 1 << 0, /* a thread has begun to fault it in */
    MARK_STAGED = 1 << 1,
    MARK_DATA = 1 << 2,
    MARK_ZEROS = 1 << 3, /* some of what was copied to it was zero */
    MARK_REACHED = 1 << 4, /* the copy has come to it, so it is too late to stage it */
};

enum place { UNDECIDED, IN_MEMORY, LEAVING, ON_DISK, COMING, ON_DISK_AND_IN_MEMORY };

struct chunk {
    _Atomic unsigned char marks;
    _Atomic unsigned char place;
    uint64_t checksum;
};

struct store {
    char *base;
    size_t bytes; /* in whole pages */
    struct chunk *chunks;
    size_t chunk_count;
};

extern struct store store;

static inline size_t chunk_of(const char *address)
{
    return (size_t)(address - store.base) / CHUNK;
}

static inline char *chunk_start(size_t index) { return store.base + index * CHUNK; }

static inline size_t chunk_bytes(size_t index)
{
    return index + 1 < store.chunk_count ? CHUNK : store.bytes - index * CHUNK;
}

static inline bool has_memory(const struct chunk *chunk)
{
    return chunk->marks & (MARK_STAGING | MARK_STAGED | MARK_DATA);
}

/* sparse.c */

/* The first `populated` bytes have memory already. False if there is none for the table. */
bool store_open(char *base, size_t bytes, size_t populated, bool sparse);
void store_close(void);
void store_forget(void);
void store_write(char *to, const char *from, size_t bytes);
void store_read(char *to, const char *from, size_t bytes);
/* After a step: gives back whatever holds only zeros, and publishes the sizes. */
void store_settle(void);
void store_spill(void);

/* These two are for the crew in copy.c. */
bool stage_one_ahead(void);
void copy_unless_zero(char *to, const char *from, size_t bytes, copier *copy);

/* disk.c */

bool disk_is_open(void);
void disk_open(int fd);
void disk_close(void);
void disk_forget(void);
/* Each makes these addresses ready for a copy, and moves on the chunks that the copy has left. */
void disk_before_write(const char *start, size_t bytes);
void disk_before_read(const char *start, size_t bytes);
/* Ends the I/O. With `place_all`, first sends every chunk beyond the memory budget to the file. */
void disk_finish(bool place_all);
void disk_verify(void);

/* handover.c */

void offer_socket(void);
void take_file(uint64_t pid_and_fd);

#endif
