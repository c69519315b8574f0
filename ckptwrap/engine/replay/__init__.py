"""Fills saved tensors by running the Python forward again."""
