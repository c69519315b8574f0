"""Exact activation checkpointing for PyTorch."""
