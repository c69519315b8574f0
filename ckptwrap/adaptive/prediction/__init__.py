"""Predicts the memory of a call from the calls that were traced or measured before it."""
