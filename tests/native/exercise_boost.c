/* Drives boost's hooks as libcuda would, with the sources compiled in, for the sanitizers. */
#include "hooks.c"

#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>

#define PIECE (2 * MIB)

static size_t cpus;
static char *gpu, *returned;

/* Linked in place of the real one, so that many threads can be tried on a small machine. */
size_t __wrap_usable_cpus(void) { return cpus; }

void __real_spin_or_sleep(unsigned *spins);

/* Linked around the real one, whose spins take a sanitizer a hundred times as long. */
void __wrap_spin_or_sleep(unsigned *spins)
{
    *spins = *spins == 20 ? SPINS_BEFORE_SLEEP : *spins;
    __real_spin_or_sleep(spins);
}

void __real_copy_piece(char *, const char *, size_t, enum direction, struct store *);

/* Linked around the real one. While a chunk is copied to, no thread is staging it, and none can
 * begin to: that takes a chunk without marks. */
void __wrap_copy_piece(char *to, const char *from, size_t bytes, enum direction direction,
                       struct store *sparse)
{
    const struct store *store = store_find(to, 1);
    if (store) {
        size_t last = chunk_of(store, to + bytes - 1);
        for (size_t index = chunk_of(store, to); index <= last; index++) {
            unsigned char marks = store->chunks[index].marks;
            assert(marks && (marks & (MARK_STAGING | MARK_STAGED)) != MARK_STAGING);
        }
    }
    __real_copy_piece(to, from, bytes, direction, sparse);
}

static void back_to_poll(enum command command, size_t bytes)
{
    status->command_bytes = bytes;
    status->command = command;
    between_messages();
}

static void copy_all(char *to, const char *from, size_t bytes)
{
    for (size_t at = 0; at < bytes; at += PIECE)
        hooked_memcpy(to + at, from + at, bytes - at < PIECE ? bytes - at : PIECE);
}

static void cycle(size_t bytes, size_t skew)
{
    uint64_t sent = status->bytes_to_host, received = status->bytes_to_gpu;
    char *image = hooked_mmap(NULL, bytes + skew, PROT_READ | PROT_WRITE, IMAGE_FLAGS, -1, 0);
    assert(image != MAP_FAILED && status->image_bytes == bytes + skew);
    for (size_t at = 0; at < bytes + skew; at += 4001)
        assert(image[at] == 0);
    copy_all(image + skew, gpu, bytes);
    back_to_poll(COMMAND_NONE, 0);

    memset(returned, 0, bytes + 1);
    copy_all(returned, image + skew, bytes);
    assert(hooked_munmap(image, bytes + skew) == 0);
    back_to_poll(COMMAND_NONE, 0);
    assert(memcmp(gpu, returned, bytes) == 0 && returned[bytes] == 0);
    assert(status->bytes_to_host - sent == bytes && status->bytes_to_gpu - received == bytes);
}

static void give_file(const char *directory)
{
    int file = open(directory, O_TMPFILE | O_RDWR, 0600);
    status->store.ram_budget = 2 * PIECE;
    back_to_poll(COMMAND_TAKE_FILE, (uint64_t)getpid() << 32 | (uint64_t)file);
    assert(disk_is_open() && close(file) == 0);
}

/* Three images are written in turns, one from another, and the last is unmapped in two parts. */
static void cycle_with_several_images(size_t bytes, const char *directory)
{
    char *images[3];
    give_file(directory);
    for (size_t i = 0; i < 3; i++)
        images[i] = hooked_mmap(NULL, bytes, PROT_READ | PROT_WRITE, IMAGE_FLAGS, -1, 0);
    for (size_t at = 0; at < bytes; at += PIECE)
        for (size_t i = 0; i < 2; i++)
            hooked_memcpy(images[i] + at, gpu + i + at, PIECE);
    copy_all(images[2], images[1], bytes);
    back_to_poll(COMMAND_NONE, 0);
    assert(status->all_images_bytes == 3 * bytes && status->image_bytes == bytes);
    assert(status->store.image_disk_bytes == 3 * bytes - 2 * PIECE);

    for (size_t i = 0; i < 2; i++) {
        copy_all(returned, images[i], bytes);
        assert(memcmp(returned, gpu + i, bytes) == 0 && hooked_munmap(images[i], bytes) == 0);
    }
    assert(hooked_munmap(images[2], 3 * MIB) == 0);
    copy_all(returned, images[2] + 3 * MIB, bytes - 3 * MIB);
    assert(memcmp(returned, gpu + 1 + 3 * MIB, bytes - 3 * MIB) == 0);
    assert(hooked_munmap(images[2] + 3 * MIB, bytes - 3 * MIB) == 0);
    back_to_poll(COMMAND_NONE, 0);
    assert(!disk_is_open() && status->all_images_bytes == 0);
}

/* Runs of zeros of every length, and a jump back that replaces data with zeros. */
static void cycle_with_zeros(size_t bytes, const char *directory)
{
    char *mixed = calloc(1, bytes);
    for (size_t at = 0, run = 1; at + 2 * run < bytes; at += 2 * run, run = run * 3 + 1)
        memcpy(mixed + at, gpu + at, run);
    if (directory)
        give_file(directory);
    char *image = hooked_mmap(NULL, bytes + 5, PROT_READ | PROT_WRITE, IMAGE_FLAGS, -1, 0);
    copy_all(image + 5, gpu, bytes - PIECE);
    copy_all(image + 5, mixed, bytes);
    back_to_poll(COMMAND_NONE, 0);
    assert(status->store.image_ram_bytes < bytes * 3 / 4);

    memset(returned, 1, bytes);
    copy_all(returned, image + 5, bytes);
    assert(hooked_munmap(image, bytes + 5) == 0);
    back_to_poll(COMMAND_NONE, 0);
    assert(!disk_is_open() && memcmp(mixed, returned, bytes) == 0);
    free(mixed);
}

/* Every sixth piece has data, and straddles two chunks. The rest is parked. */
static void cycle_while_parked(void)
{
    const size_t bytes = 24 * PIECE;
    char *expected = calloc(1, bytes);
    for (size_t at = MIB; at < bytes; at += 6 * PIECE)
        memcpy(expected + at, gpu, PIECE);
    status->park.parked_bytes = 20 * PIECE;
    char *image = hooked_mmap(NULL, bytes, PROT_READ | PROT_WRITE, IMAGE_FLAGS, -1, 0);
    copy_all(image, expected, bytes);
    assert(store_find(image, 1)->takes_small_pages);
    status->park.parked_bytes = 0;
    back_to_poll(COMMAND_NONE, 0);
    assert(status->store.image_ram_bytes == 4 * PIECE && memcmp(image, expected, bytes) == 0);
    assert(hooked_munmap(image, bytes) == 0);
    back_to_poll(COMMAND_NONE, 0);
    free(expected);
}

/* A saved image is read in order, and then out of order. It has more chunks than there are buffers,
 * and each has its zeros elsewhere, so a buffer's earlier content would show. */
static void cycle_through_a_save(const char *directory)
{
    const size_t bytes = 40 * PIECE;
    char *expected = calloc(1, bytes);
    char *image = hooked_mmap(NULL, bytes, PROT_READ | PROT_WRITE, IMAGE_FLAGS, -1, 0);
    for (size_t chunk = 0; chunk < bytes / PIECE; chunk += 1 + (chunk % 11 == 3))
        memcpy(expected + chunk * (PIECE + 4 * KIB), gpu + chunk, 9 * KIB);
    copy_all(image, expected, bytes);
    back_to_poll(COMMAND_NONE, 0);
    int file = open(directory, O_TMPFILE | O_RDWR, 0600);
    back_to_poll(COMMAND_SAVE_IMAGE, (uint64_t)getpid() << 32 | (uint64_t)file);
    assert(status->save.holds_image && close(file) == 0);

    for (size_t round = 0; round < 42; round++) {
        size_t at = (round < 39 ? round : 28 + round * 7 % 10) * PIECE + 77;
        hooked_memcpy(returned, image + at, PIECE);
        assert(memcmp(returned, expected + at, PIECE) == 0);
    }
    assert(hooked_munmap(image, bytes) == 0);
    back_to_poll(COMMAND_NONE, 0);
    free(expected);
}

/* Every byte, whatever the size and alignment, and none beside them. */
static void odd_pieces(void)
{
    uint64_t chance = 1;
    for (int round = 0; round < 40; round++) {
        chance = chance * 6364136223846793005u + 1442695040888963407u;
        size_t bytes = 1 + (chance >> 33) % (PIECE >> round % 16), skew = 1 + round * 5;
        memset(returned, 0, skew + bytes + 1);
        copy_piece(returned + skew, gpu, bytes, (enum direction)(round % 3), NULL);
        assert(memcmp(returned + skew, gpu, bytes) == 0);
        assert(returned[skew - 1] == 0 && returned[skew + bytes] == 0);
    }
    copy_finish();
}

/* The application's own threads go on calling libcuda all the while. */
static void *application(void *stop)
{
    prctl(PR_SET_NAME, "application");
    char *own = hooked_mmap(NULL, 8 * MIB, PROT_READ | PROT_WRITE, IMAGE_FLAGS, -1, 0);
    while (!*(_Atomic bool *)stop) {
        hooked_memcpy(own, own + 4 * MIB, SMALLEST_PIECE);
        assert(!store_find(own, 1));
        pause_for(5 * MILLISECOND);
    }
    assert(hooked_munmap(own, 8 * MIB) == 0);
    return NULL;
}

int main(int count, char **arguments)
{
    assert(count == 2); /* a directory on a disk */
    const size_t most = 13 * MIB;
    gpu = malloc(most), returned = malloc(most + 1);
    for (size_t at = 0; at < most / sizeof(uint64_t); at++)
        ((uint64_t *)gpu)[at] = at * 0x9E3779B97F4A7C15 | 0x0101010101010101;
    adopt_process();
    assert(status_create(OPTION_ALL_SPEEDUPS, 0));

    _Atomic bool stop = false;
    pthread_t other;
    prctl(PR_SET_NAME, "main");
    pthread_create(&other, NULL, application, &stop);
    prctl(PR_SET_NAME, "cuda00001400006");

    const size_t sizes[] = {1, 2, 4, 16};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        cpus = sizes[i];
        status->options = OPTION_ALL_SPEEDUPS;
        odd_pieces();
        cycle(9 * MIB + 12345, 7);
        cycle_with_zeros(most, NULL);
        cycle_with_zeros(most, arguments[1]);
        cycle_while_parked();
        if (cpus == 2) {
            cycle_with_several_images(8 * MIB, arguments[1]);
            cycle_through_a_save(arguments[1]);
        }
        if (cpus == 2 || cpus == 4)
            continue; /* what follows only tells one thread from several */
        /* A prepared image that is too large, one that is short, and one that is far too small. */
        for (size_t prepared = 12 * MIB; prepared >= 4 * MIB; prepared -= 4 * MIB) {
            back_to_poll(COMMAND_PREPARE, prepared);
            cycle(8 * MIB + 300 * KIB, 64);
            assert(status->spare_bytes == 0);
        }
        status->options |= OPTION_KEEP_IMAGE;
        cycle(most, 0);
        cycle(most - 1, 1);
        assert(status->spare_bytes == most);
        back_to_poll(COMMAND_RELEASE, 0);
        back_to_poll(COMMAND_PREPARE, most);
        back_to_poll(COMMAND_RELEASE, 0);
        status->options = 0;
        cycle(5 * MIB, 3);
    }

    stop = true;
    pthread_join(other, NULL);
    while (status->busy_threads)
        pause_for(1000000);
    assert(status->spare_bytes == 0 && status->image_bytes == 0);
    puts("all cycles intact");
    return 0;
}
