/* Drives boost's hooks as libcuda would, with the sources compiled in, for the sanitizers. */
#include "hooks.c"

#include <assert.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#define PIECE (2 * MIB)

static size_t cpus;
static char *gpu, *returned;

/* Linked in place of the real one, so that a large crew can be tried on a small machine. */
size_t __wrap_usable_cpus(void) { return cpus; }

void __real_copy_piece(char *, const char *, size_t, enum direction, bool);

/* Linked around the real one. While a chunk is copied to, no thread is staging it, and none can
 * begin to: that takes a chunk without marks. */
void __wrap_copy_piece(char *to, const char *from, size_t bytes, enum direction direction,
                       bool skip_zeros)
{
    if (image_contains(to)) {
        for (size_t index = chunk_of(to); index <= chunk_of(to + bytes - 1); index++) {
            unsigned char marks = store.chunks[index].marks;
            assert(marks && (marks & (MARK_STAGING | MARK_STAGED)) != MARK_STAGING);
        }
    }
    __real_copy_piece(to, from, bytes, direction, skip_zeros);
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

/* Runs of zeros of every length, and a jump back that replaces data with zeros. */
static void cycle_with_zeros(size_t bytes, const char *directory)
{
    char *mixed = calloc(1, bytes);
    for (size_t at = 0, run = 1; at + 2 * run < bytes; at += 2 * run, run = run * 3 + 1)
        memcpy(mixed + at, gpu + at, run);
    if (directory) {
        int file = open(directory, O_TMPFILE | O_RDWR, 0600);
        status->ram_budget = 2 * PIECE;
        back_to_poll(COMMAND_TAKE_FILE, (uint64_t)getpid() << 32 | (uint64_t)file);
        assert(disk_is_open() && close(file) == 0);
    }
    char *image = hooked_mmap(NULL, bytes + 5, PROT_READ | PROT_WRITE, IMAGE_FLAGS, -1, 0);
    copy_all(image + 5, gpu, bytes - PIECE);
    copy_all(image + 5, mixed, bytes);
    back_to_poll(COMMAND_NONE, 0);
    assert(status->image_ram_bytes < bytes * 3 / 4);

    memset(returned, 1, bytes);
    copy_all(returned, image + 5, bytes);
    assert(hooked_munmap(image, bytes + 5) == 0 && !disk_is_open());
    back_to_poll(COMMAND_NONE, 0);
    assert(memcmp(mixed, returned, bytes) == 0);
    free(mixed);
}

/* Every byte, whatever the size and alignment, and none beside them. */
static void odd_pieces(void)
{
    uint64_t chance = 1;
    for (int round = 0; round < 40; round++) {
        chance = chance * 6364136223846793005u + 1442695040888963407u;
        size_t bytes = 1 + (chance >> 33) % (PIECE >> round % 16), skew = 1 + round * 5;
        memset(returned, 0, skew + bytes + 1);
        copy_piece(returned + skew, gpu, bytes, (enum direction)(round % 3), false);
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
        hooked_memcpy(own, own + 4 * MIB, MIB);
        assert(!image_contains(own));
        pause_for(1000000);
    }
    assert(hooked_munmap(own, 8 * MIB) == 0);
    return NULL;
}

int main(int count, char **arguments)
{
    assert(count == 2); /* a directory on a disk */
    const size_t most = 13 * MIB;
    gpu = malloc(most), returned = malloc(most + 1);
    for (size_t at = 0; at < most; at++)
        gpu[at] = (char)(at * 2654435761u >> 13 | 1);
    installed_in = getpid();
    assert(status_publish(ALL_SPEEDUPS, 0));

    _Atomic bool stop = false;
    pthread_t other;
    prctl(PR_SET_NAME, "main");
    pthread_create(&other, NULL, application, &stop);
    prctl(PR_SET_NAME, "cuda00001400006");

    const size_t sizes[] = {1, 2, 4, 16};
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++) {
        cpus = sizes[i];
        status->options = ALL_SPEEDUPS;
        odd_pieces();
        cycle(9 * MIB + 12345, 7);
        cycle_with_zeros(most, NULL);
        cycle_with_zeros(most, arguments[1]);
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
