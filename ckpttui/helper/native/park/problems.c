/* Remembers why a task failed. */
#include "park.h"

#include <stdarg.h>
#include <stdio.h>

struct problem problem;
bool is_in_trial;

bool fail(enum park_result result, const char *format, ...)
{
    if (problem.result != PARK_DONE)
        return false;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(problem.text, sizeof problem.text, format, arguments);
    va_end(arguments);
    problem.result = result;
    return false;
}
