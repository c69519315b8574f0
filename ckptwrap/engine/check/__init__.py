"""Checks by value that backward gets the tensors that forward saved."""
