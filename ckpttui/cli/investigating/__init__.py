"""The commands that look into transitions, images and the host."""
