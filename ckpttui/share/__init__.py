"""Who gets the GPU next: a pure policy, and the loop that follows it. See docs/sharing.md."""
