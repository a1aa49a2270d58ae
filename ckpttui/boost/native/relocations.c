/* Finds libcuda and points some of its JUMP_SLOT entries elsewhere. */
#include "boost.h"

#include <link.h>
#include <string.h>

#if defined(__x86_64__)
#define JUMP_SLOT R_X86_64_JUMP_SLOT
#elif defined(__aarch64__)
#define JUMP_SLOT R_AARCH64_JUMP_SLOT
#else
#error "boost knows x86-64 and aarch64"
#endif

/* The library's segment of this type: any, or the one that holds `address`. */
static const Elf64_Phdr *segment(const struct libcuda *library, uint32_t type, const void *address)
{
    const Elf64_Phdr *headers = library->headers;
    for (size_t i = 0; i < library->header_count; i++) {
        uintptr_t offset = (uintptr_t)address - library->base - headers[i].p_vaddr;
        if (headers[i].p_type == type && (!address || offset < headers[i].p_memsz))
            return &headers[i];
    }
    return NULL;
}

struct search {
    const void *code;
    struct libcuda *found;
};

static int consider(struct dl_phdr_info *info, size_t size, void *context)
{
    (void)size;
    struct search *search = context;
    const char *slash = strrchr(info->dlpi_name, '/');
    if (strncmp(slash ? slash + 1 : info->dlpi_name, "libcuda.so", strlen("libcuda.so")) != 0)
        return false;
    *search->found = (struct libcuda){info->dlpi_addr, info->dlpi_phdr, info->dlpi_phnum};
    return segment(search->found, PT_LOAD, search->code) != NULL;
}

bool find_libcuda(const void *code, struct libcuda *found)
{
    return dl_iterate_phdr(consider, &(struct search){code, found});
}

static uintptr_t dynamic_entry(const struct libcuda *library, Elf64_Sxword tag)
{
    const Elf64_Phdr *dynamic = segment(library, PT_DYNAMIC, NULL);
    if (dynamic)
        for (const Elf64_Dyn *entry = (void *)(library->base + dynamic->p_vaddr); entry->d_tag;
             entry++)
            if (entry->d_tag == tag)
                return entry->d_un.d_val;
    return 0;
}

/* The loader makes these entries absolute, unless the dynamic section is read-only. */
static const void *dynamic_table(const struct libcuda *library, Elf64_Sxword tag)
{
    uintptr_t value = dynamic_entry(library, tag);
    return (void *)(value && value < library->base ? library->base + value : value);
}

/* NULL unless the symbol has a slot and the slot is writable as it stands. */
static void (**find_slot(const struct libcuda *library, const char *symbol))(void)
{
    const Elf64_Rela *relocations = dynamic_table(library, DT_JMPREL);
    const Elf64_Sym *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    if (!relocations || !symbols || !names || dynamic_entry(library, DT_PLTREL) != DT_RELA)
        return NULL;

    size_t count = dynamic_entry(library, DT_PLTRELSZ) / sizeof *relocations;
    for (const Elf64_Rela *each = relocations; each < relocations + count; each++) {
        if (ELF64_R_TYPE(each->r_info) != JUMP_SLOT ||
            strcmp(names + symbols[ELF64_R_SYM(each->r_info)].st_name, symbol) != 0)
            continue;
        void *slot = (void *)(library->base + each->r_offset);
        const Elf64_Phdr *holder = segment(library, PT_LOAD, slot);
        bool writable = holder && holder->p_flags & PF_W && !segment(library, PT_GNU_RELRO, slot);
        return writable ? slot : NULL;
    }
    return NULL;
}

bool can_redirect(const struct libcuda *libcuda, const struct hook *hooks, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (hooks[i].required && !find_slot(libcuda, hooks[i].symbol))
            return false;
    return true;
}

void redirect(const struct libcuda *libcuda, const struct hook *hooks, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        void (**slot)(void) = find_slot(libcuda, hooks[i].symbol);
        if (slot)
            __atomic_store_n(slot, hooks[i].replacement, __ATOMIC_RELEASE);
    }
}
