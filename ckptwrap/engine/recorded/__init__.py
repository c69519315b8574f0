"""Fills saved tensors from recorded torch calls."""
