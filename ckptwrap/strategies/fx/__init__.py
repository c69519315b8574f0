"""Chen's segments on torch.fx graphs."""
