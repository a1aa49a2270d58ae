"""Samples transfers, and makes sense of the samples."""
