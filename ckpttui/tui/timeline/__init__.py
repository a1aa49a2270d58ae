"""The full-screen timeline of the journal, without its widgets."""
