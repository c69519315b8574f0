"""Tensors that record the operators that act on each token alone, and are computed a few rows at a time."""
