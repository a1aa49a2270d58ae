"""Decides who has the GPUs under a sharer. All of it is pure, and `step.step` is the way in."""
