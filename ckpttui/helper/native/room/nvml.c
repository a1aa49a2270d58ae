/* Tells a shared process the same figures through NVML as through cuMemGetInfo.
 *
 * Programs such as ollama open NVML, look the function up, ask, and close it again. So the helper
 * keeps the library open, and changes the function's entry in its symbol table. No code is changed.
 * Version 2 of the function, which ckpttui and most monitors use, still gives the card's figures.
 */
#include "room.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct nvml_memory {
    uint64_t total, free, used;
};

static int (*real_get_memory)(void *card, struct nvml_memory *memory);
static int (*get_uuid)(void *card, char *text, unsigned room);

/* NVML writes it as GPU- and 32 hexadecimal digits, with dashes between some. */
static bool identify(void *card, struct device *device)
{
    static const char digits[] = "0123456789abcdef";
    char text[96] = "";
    if (get_uuid(card, text, sizeof text - 1) != 0 || strncmp(text, "GPU-", 4) != 0)
        return false;
    uint8_t *bytes = (uint8_t *)device->uuid;
    size_t count = 0;
    for (const char *each = text + 4; *each && count < 2 * sizeof device->uuid; each++) {
        const char *digit = strchr(digits, *each);
        if (digit)
            bytes[count / 2] |= (uint8_t)((digit - digits) << (count % 2 ? 0 : 4));
        count += digit != NULL;
    }
    return count == 2 * sizeof device->uuid;
}

static int get_memory(void *card, struct nvml_memory *memory)
{
    struct device device = {0};
    int result = real_get_memory(card, memory);
    const struct gpu_terms *terms =
        result == 0 && identify(card, &device) ? figures_for(&device) : NULL;
    if (terms) {
        apply_figures(terms, &memory->free, &memory->total);
        memory->used = memory->total - memory->free;
    }
    return result;
}

static void redirect(void *function, void *replacement)
{
    Dl_info place;
    Elf64_Sym *symbol = NULL;
    if (!dladdr1(function, &place, (void **)&symbol, RTLD_DL_SYMENT) || !symbol ||
        strcmp(place.dli_sname, "nvmlDeviceGetMemoryInfo") != 0)
        return;
    const Elf64_Ehdr *header = place.dli_fbase;
    uintptr_t base = (uintptr_t)function - symbol->st_value, size = (uintptr_t)getpagesize();
    struct libcuda library = {base, (const char *)header + header->e_phoff, header->e_phnum};
    void *page = (void *)((uintptr_t)&symbol->st_value / size * size);
    int access = PROT_READ | (is_code(&library, symbol) ? PROT_EXEC : 0) |
                 (is_writable(&library, symbol) ? PROT_WRITE : 0);
    if (mprotect(page, size, access | PROT_WRITE) != 0)
        return;
    symbol->st_value = (uintptr_t)replacement - base;
    mprotect(page, size, access);
}

void answer_nvml_if_shared(void)
{
    static _Atomic bool is_tried;
    if (is_tried || !is_shared() || atomic_exchange(&is_tried, true))
        return;
    void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_NODELETE);
    if (library && (get_uuid = dlsym(library, "nvmlDeviceGetUUID")) &&
        (real_get_memory = dlsym(library, "nvmlDeviceGetMemoryInfo")))
        redirect(real_get_memory, get_memory);
    else
        dlerror(); /* the program must not find our error there */
}
