"""Finds the frozen processes that are due to come back, and thaws them."""
