"""Decides what a sharer keeps in host memory."""
