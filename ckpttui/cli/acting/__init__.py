"""The commands that change a process's state."""
