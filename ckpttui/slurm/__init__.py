"""Slurm's hooks: a job gives its GPU to one from a higher partition, and gets it back."""
