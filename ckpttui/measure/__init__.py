"""Samples one transition into a timeline of steps, phases and rates."""
