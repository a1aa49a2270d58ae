"""Whole processes on disk: the directory and its manifest, and running CRIU."""
