"""Saves and loads as transitions. `ckpttui.saved` has the directory's format and CRIU."""
