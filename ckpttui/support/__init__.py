"""General utilities: text formatting, paths, files, the log, and starting subprocesses."""
