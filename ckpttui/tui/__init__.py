"""The terminal UI: a thin face on the monitor, the runner and the recordings."""
