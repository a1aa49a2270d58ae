"""A request's way: plan, check, run, record."""
