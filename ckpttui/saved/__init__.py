"""Saves whole processes to a directory with CRIU, and loads them from it."""
