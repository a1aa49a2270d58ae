"""Stand-ins for a GPU and its processes, and small programs for a real one."""
