/* Keeps pages in a file with no name. Each has a slot, and a slot that is given up is used again.
 *
 * The file is opened for direct I/O, so it takes no page cache. What is read from it is not checked
 * here, since every page is digested once it is back on the GPU.
 */
#include "park.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MORE_SLOTS 4096

static int file = -1;
static bool *is_taken; /* by slot, counted from 0 */
static size_t slot_count, taken_count, first_free;

void spill_open(int fd)
{
    if (spill_is_open())
        close(fd);
    else
        status->copy.copy_fd = (uint64_t)(file = fd);
}

void spill_replace(int fd)
{
    if (spill_is_open())
        close(file);
    status->copy.copy_fd = (uint64_t)(file = fd);
}

bool spill_is_open(void)
{
    return file >= 0;
}

void spill_close_if_empty(void)
{
    if (taken_count || !spill_is_open())
        return;
    close(file);
    file = -1;
    status->copy.copy_fd = 0;
}

static off_t offset_of(const struct page *page)
{
    return (off_t)((page->slot - 1) * PAGE_BYTES);
}

static bool take_slot(struct page *page)
{
    if ((taken_count + 1) * PAGE_BYTES > status->copy.disk_limit)
        return fail(PARK_NOT_NOW, "neither host memory nor the disk has room for its host copy");
    while (first_free < slot_count && is_taken[first_free])
        first_free++;
    if (first_free == slot_count) {
        bool *longer = realloc(is_taken, slot_count + MORE_SLOTS);
        if (!longer)
            return fail(PARK_NOT_NOW, "it is out of host memory");
        is_taken = longer;
        memset(is_taken + slot_count, false, MORE_SLOTS);
        slot_count += MORE_SLOTS;
    }
    is_taken[first_free] = true;
    page->slot = (uint32_t)first_free + 1;
    status->copy.disk_bytes = ++taken_count * PAGE_BYTES;
    return true;
}

void spill_discard(struct page *page)
{
    if (!page->slot)
        return;
    (void)!fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset_of(page), PAGE_BYTES);
    size_t index = page->slot - 1;
    is_taken[index] = false;
    first_free = index < first_free ? index : first_free;
    status->copy.disk_bytes = --taken_count * PAGE_BYTES;
    page->slot = 0;
    page->is_on_disk = false;
}

static size_t length_of_run(const struct page_io *pages, size_t count)
{
    size_t length = 1;
    while (length < count && pages[length].buffer == pages->buffer + length * PAGE_BYTES &&
           pages[length].page->slot == pages->page->slot + length)
        length++;
    return length;
}

static bool transfer(const struct page_io *pages, size_t count, bool writing)
{
    for (size_t run; count; pages += run, count -= run) {
        run = length_of_run(pages, count);
        for (size_t done = 0, bytes = run * PAGE_BYTES; done < bytes;) {
            char *buffer = pages->buffer + done;
            off_t at = offset_of(pages->page) + (off_t)done;
            ssize_t got = writing ? pwrite(file, buffer, bytes - done, at)
                                  : pread(file, buffer, bytes - done, at);
            if (got <= 0)
                return fail(PARK_NOT_NOW, "the file of its host copy cannot be %s: %s",
                            writing ? "written" : "read", strerror(got ? errno : EIO));
            done += (size_t)got;
        }
    }
    return true;
}

bool spill_write(const struct page_io *pages, size_t count)
{
    bool done = true;
    for (size_t i = 0; i < count && done; i++)
        done = pages[i].page->slot || take_slot(pages[i].page);
    done = done && transfer(pages, count, true);
    for (size_t i = 0; i < count; i++) {
        pages[i].page->is_on_disk = done;
        if (!done)
            spill_discard(pages[i].page);
    }
    status->store.bytes_to_disk += done ? count * PAGE_BYTES : 0;
    return done;
}

bool spill_read(const struct page_io *pages, size_t count)
{
    status->copy.bytes_from_disk += count * PAGE_BYTES;
    return transfer(pages, count, false);
}

/* A child that kept the file open would keep its space. */
void spill_reset_in_child(void)
{
    if (spill_is_open())
        close(file);
    file = -1;
    is_taken = NULL;
    slot_count = taken_count = first_free = 0;
}
