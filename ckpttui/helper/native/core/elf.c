/* Finds libcuda in memory, and reads its ELF tables. */
#include "core.h"

#include <link.h>
#include <string.h>

#if defined(__x86_64__)
#define JUMP_SLOT R_X86_64_JUMP_SLOT
#elif defined(__aarch64__)
#define JUMP_SLOT R_AARCH64_JUMP_SLOT
#else
#error "the helper knows x86-64 and aarch64"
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

static int match_libcuda(struct dl_phdr_info *info, size_t size, void *context)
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
    return dl_iterate_phdr(match_libcuda, &(struct search){code, found});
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

bool is_writable(const struct libcuda *library, const void *address)
{
    const Elf64_Phdr *holder = segment(library, PT_LOAD, address);
    return address && holder && holder->p_flags & PF_W && !segment(library, PT_GNU_RELRO, address);
}

bool is_code(const struct libcuda *library, const void *address)
{
    const Elf64_Phdr *holder = segment(library, PT_LOAD, address);
    return address && holder && holder->p_flags & PF_X;
}

/* Exported symbols are listed only in the hash table: each bucket starts a chain of them. */
bool each_function(const struct libcuda *library, visitor *visit)
{
    const uint32_t *table = dynamic_table(library, DT_GNU_HASH);
    const Elf64_Sym *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    if (!table || !symbols || !names)
        return false;

    uint32_t bucket_count = table[0], first_hashed = table[1], bloom_words = table[2];
    const uint32_t *buckets = table + 4 + 2 * bloom_words, *chains = buckets + bucket_count;
    for (uint32_t bucket = 0; bucket < bucket_count; bucket++) {
        for (uint32_t index = buckets[bucket]; index && index >= first_hashed; index++) {
            const Elf64_Sym *symbol = &symbols[index];
            if (ELF64_ST_TYPE(symbol->st_info) == STT_FUNC && symbol->st_shndx != SHN_UNDEF &&
                !visit(library, names + symbol->st_name,
                       (void *)(library->base + symbol->st_value)))
                return false;
            if (chains[index - first_hashed] & 1)
                break;
        }
    }
    return true;
}

void *_Atomic *find_relocation(const struct libcuda *library, const char *symbol)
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
        return is_writable(library, slot) ? slot : NULL;
    }
    return NULL;
}

/* Only the thread that starts the helper looks functions up. */
static const char *wanted_name;
static const uint8_t *found_code;

static bool is_not_wanted(const struct libcuda *library, const char *name, const uint8_t *code)
{
    (void)library;
    found_code = strcmp(name, wanted_name) == 0 ? code : NULL;
    return !found_code;
}

cuda_function *find_function(const struct libcuda *library, const char *name)
{
    wanted_name = name;
    found_code = NULL;
    each_function(library, is_not_wanted);
    return (cuda_function *)found_code;
}
