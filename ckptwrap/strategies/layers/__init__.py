"""Chooses among a model's layers by a fixed rule: √n, an interval, size, cost or name."""
