/* Stands in for a profiler's injection library. It adds a line to the file $INJECTION_LOG. */
#include <stdio.h>
#include <stdlib.h>

int InitializeInjection(void)
{
    FILE *log = fopen(getenv("INJECTION_LOG"), "a");
    return log && fputs("started\n", log) >= 0 && fclose(log) == 0;
}
