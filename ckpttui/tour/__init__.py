"""A guided walk through the mechanism, on processes of its own."""
