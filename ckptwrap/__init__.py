"""Exact activation checkpointing for PyTorch. The names listed here and in `ckptwrap.nn` are the public ones."""

from ckptwrap.contexts import disable_checkpointing, enable_checkpointing, is_checkpointing, is_recomputing
from ckptwrap.errors import BudgetError, CheckpointError, OffloadError, PlanError, ReplayError
from ckptwrap.verification import verify
from ckptwrap.wrapper import apply_checkpointing, checkpoint, checkpoint_wrapper, remove_checkpointing

__all__ = [
    "BudgetError",
    "CheckpointError",
    "OffloadError",
    "PlanError",
    "ReplayError",
    "apply_checkpointing",
    "checkpoint",
    "checkpoint_wrapper",
    "disable_checkpointing",
    "enable_checkpointing",
    "is_checkpointing",
    "is_recomputing",
    "remove_checkpointing",
    "verify",
]
