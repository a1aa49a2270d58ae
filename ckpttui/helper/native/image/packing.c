/* Writes a chunk to a save's file, and reads it back. Only the pages that are not zero are stored,
 * one after another, so the file has no holes that a copy could fill in. */
#include "image.h"

#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

int transfer_bytes(long call, int fd, char *start, size_t bytes, uint64_t offset)
{
    /* The kernel would answer this write with SIGXFSZ, which kills the process. */
    if (call == SYS_pwrite64 && offset + bytes > soft_limit(RLIMIT_FSIZE))
        return EFBIG;
    for (size_t done = 0; done < bytes;) {
        long moved = syscall(call, fd, start + done, bytes - done, offset + done);
        if (moved <= 0)
            return moved ? errno : EBADMSG;
        done += (size_t)moved;
    }
    return 0;
}

static bool has_page(const struct packing *packing, size_t page)
{
    return page < CHUNK / SMALL_PAGE && packing->pages[page / 64] >> page % 64 & 1;
}

int transfer_packed(long call, int fd, char *start, const struct packing *packing)
{
    uint64_t offset = packing->offset;
    int error = 0;
    for (size_t page = 0, run = 0; page <= CHUNK / SMALL_PAGE && !error; page++) {
        if (has_page(packing, page)) {
            run += SMALL_PAGE;
        } else if (run) {
            error = transfer_bytes(call, fd, start + page * SMALL_PAGE - run, run, offset);
            offset += run;
            run = 0;
        }
    }
    return error;
}

void pack(const char *start, size_t bytes, _Atomic uint64_t *file_end, struct packing *packing)
{
    for (size_t page = 0; page < bytes / SMALL_PAGE; page++) {
        if (!is_zero(start + page * SMALL_PAGE, SMALL_PAGE)) {
            packing->pages[page / 64] |= (uint64_t)1 << page % 64;
            packing->bytes += SMALL_PAGE;
        }
    }
    packing->offset = atomic_fetch_add(file_end, packing->bytes);
}
