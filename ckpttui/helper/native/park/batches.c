/* Sends pages across the link, and publishes the progress after each batch. Batches grow until
 * their number costs no time. */
#include "park.h"

#define SHORTEST_BATCH (8 * MILLISECOND)

bool start_batch(struct pace *pace, const struct page_move *moves, size_t count)
{
    pace->began_at = pace->pages_under_way ? pace->began_at : now();
    pace->pages_under_way += count;
    return pace->by_kernel ? gpu_launch_moves(moves, count)
                           : gpu_start_moves(moves, count, pace->to_gpu);
}

bool finish_batch(struct pace *pace)
{
    if (!pace->pages_under_way)
        return true;
    if (!gpu_finish())
        return false;
    uint64_t ended_at = now();
    if (ended_at - pace->began_at < SHORTEST_BATCH && pace->pages_a_batch < MOST_PAGES_A_BATCH)
        pace->pages_a_batch *= 2;
    if (!is_in_trial) {
        status->copy_began_at = status->copy_began_at ? status->copy_began_at : pace->began_at;
        status->copy_ended_at = ended_at;
        status->copying_time += ended_at - pace->began_at;
        *(pace->to_gpu ? &status->bytes_to_gpu : &status->bytes_to_host) +=
            pace->pages_under_way * PAGE_BYTES;
    }
    pace->pages_under_way = 0;
    return true;
}

bool move_file_batch(struct file_batch *batch, const struct slice *slice, struct pace *pace)
{
    struct page_move moves[MOST_TRANSIT_PAGES];
    size_t count = batch->count;
    batch->count = 0;
    if (count && !finish_batch(pace))
        return false;
    if (!count || has_gone(slice))
        return true;
    for (size_t i = 0; i < count; i++) {
        uint64_t on_gpu = address_of(slice, batch->pages[i].page);
        uint64_t on_host = (uintptr_t)batch->pages[i].buffer;
        moves[i] = pace->to_gpu ? (struct page_move){on_gpu, on_host}
                                : (struct page_move){on_host, on_gpu};
    }
    return (!pace->to_gpu || spill_read(batch->pages, count)) && start_batch(pace, moves, count) &&
           finish_batch(pace) && (pace->to_gpu || spill_write(batch->pages, count));
}

bool add_to_file_batch(struct file_batch *batch, const struct slice *slice, struct page *page,
                       struct pace *pace)
{
    size_t room;
    char *transit = host_copy_transit(&room);
    if (!transit)
        return false;
    batch->pages[batch->count] = (struct page_io){page, transit + batch->count * PAGE_BYTES};
    return ++batch->count < room || move_file_batch(batch, slice, pace);
}
