/* Tells ckpttui why a command failed. */
#include "park.h"

#include <stdarg.h>
#include <stdio.h>

bool fail(enum park_result result, const char *format, ...)
{
    if (status->park.result != PARK_DONE)
        return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(status->park_problem, sizeof status->park_problem, format, arguments);
    va_end(arguments);
    status->park.result = result;
    return false;
}
