/* Reads numbers from text. */
#include "core.h"

#include <string.h>

/* This replaces strtoul(), which new headers rename to a symbol that older glibcs lack. */
uint64_t parse_number(const char **text)
{
    static const char digits[] = "0123456789abcdef";
    size_t base = strncmp(*text, "0x", 2) == 0 ? 16 : 10;
    uint64_t value = 0;
    const char *digit;
    for (*text += base == 16 ? 2 : 0; (digit = memchr(digits, **text, base)); ++*text)
        value = value * base + (uint64_t)(digit - digits);
    return value;
}
