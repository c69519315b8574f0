"""Stands in for `fairscale.nn.checkpoint.checkpoint_activations`."""

from ckptwrap.contexts import disable_checkpointing, enable_checkpointing, is_checkpointing, is_recomputing
from ckptwrap.wrapper import checkpoint_wrapper

__all__ = ["checkpoint_wrapper", "disable_checkpointing", "enable_checkpointing", "is_checkpointing", "is_recomputing"]
