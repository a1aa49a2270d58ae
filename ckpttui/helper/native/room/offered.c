/* Works out how much memory a shared process is told that its GPU has, and has free. */
#include "room.h"

uint64_t within_cap(uint64_t bytes)
{
    uint64_t cap = status->room.max_memory;
    return cap ? at_most(bytes, cap) : bytes;
}

const struct gpu_terms *figures_for(const struct device *device)
{
    const struct gpu_terms *terms = NULL;
    bool is_told = status->room.max_memory || !status->copy.only_caps;
    /* The sharer may go between the two. */
    for (unsigned attempts = 0; is_told && !terms && attempts < 2 && await_restart(); attempts++)
        terms = terms_for(device) && await_figures() ? terms_for(device) : NULL;
    return terms;
}

void apply_figures(const struct gpu_terms *terms, uint64_t *free, uint64_t *total)
{
    *total = within_cap(*total);
    *free = at_most(terms->obtainable, status->copy.only_caps ? at_most(*free, *total) : *total);
}
