"""Losses and other results of lazy logits."""
