"""What the process table holds and how it is laid out. Nothing here needs Textual."""
