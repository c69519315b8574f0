"""Stands in for `fairscale.nn.checkpoint`."""

from ckptwrap.nn.checkpoint.checkpoint_activations import (
    checkpoint_wrapper,
    disable_checkpointing,
    enable_checkpointing,
    is_checkpointing,
    is_recomputing,
)

__all__ = ["checkpoint_wrapper", "disable_checkpointing", "enable_checkpointing", "is_checkpointing", "is_recomputing"]
