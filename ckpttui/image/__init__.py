"""Looks inside a frozen process's image: find it, map it, search it, change it."""
