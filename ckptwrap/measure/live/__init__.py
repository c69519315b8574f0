"""Measures steps of the user's own loop while they run."""
