"""The C library inside a process (the guard and boost), and the means to get it there."""
