"""The files and locks that all ckpttui processes on a host share."""
