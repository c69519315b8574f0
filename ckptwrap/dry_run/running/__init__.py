"""Dry runs: a model's own code, on tensors that take no memory, with a CPU's or a GPU's kernels counted."""
