"""The plots of a transfer, and of the last minutes."""
