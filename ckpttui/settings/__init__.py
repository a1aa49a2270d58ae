"""What a user can set: the config, themes and columns."""
