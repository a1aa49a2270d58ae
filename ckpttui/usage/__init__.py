"""The account of what sharing saved, and of who waited."""
