"""The C library that speeds a transfer up, and the means to get it into a process."""
