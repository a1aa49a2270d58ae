"""Measures the ways to freeze and thaw, and the guard, on processes of its own."""
