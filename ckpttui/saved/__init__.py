"""Saves a whole process to files through CRIU, and loads it again."""
