"""Stand-ins: real processes on a simulated GPU."""
