"""Past transitions: their stored form, where they are kept, and what they mean in words."""
