"""Sees the host: snapshots of it, and steps that others take."""
