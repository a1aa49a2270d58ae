/* The helper's two kernels, as the CPU runs them for a stand-in. */
#define PAGE_WORDS ((2 << 20) / 4)

typedef int kernel(uint32_t pages, void ***parameters);

static int digest_pages(uint32_t pages, void ***parameters)
{
    uint32_t **list = (void *)*parameters[0], *key = (void *)*parameters[1];
    uint64_t *sums = (void *)*parameters[2];
    for (; pages--; list += 2, sums += 5) {
        const uint32_t *data = list[0];
        uint64_t own[5] = {0};
        for (size_t at = 0; at < PAGE_WORDS; at += 2) {
            for (size_t sum = 0; sum < 4; sum++)
                own[sum] += (uint64_t)(data[at] + key[at + 4 * sum]) *
                            (data[at + 1] + key[at + 1 + 4 * sum]);
            own[4] += data[at] | data[at + 1];
        }
        for (size_t sum = 0; sum < 5; sum++)
            sums[sum] += own[sum];
    }
    return SUCCESS;
}

static int move_pages(uint32_t pages, void ***parameters)
{
    for (void **list = *parameters[0]; pages--; list += 2)
        list[1] ? memmove(list[0], list[1], 4 * PAGE_WORDS) : memset(list[0], 0, 4 * PAGE_WORDS);
    return SUCCESS;
}
