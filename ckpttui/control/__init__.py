"""Plans, checks, runs and records a request."""
