"""Exact activation checkpointing for PyTorch. The names listed here and in `ckptwrap.nn` are the public ones."""

from ckptwrap.contexts import disable_checkpointing, enable_checkpointing, is_checkpointing, is_recomputing
from ckptwrap.errors import BudgetError, CheckpointError, OffloadError, PlanError, ReplayError
from ckptwrap.planning.autofitting import autofit
from ckptwrap.planning.fitting import fit
from ckptwrap.planning.plan import Plan
from ckptwrap.planning.profiling import Profile, profile
from ckptwrap.plotting import plot
from ckptwrap.strategies.elastic import ElasticModuleMixin
from ckptwrap.strategies.elastic_controller import LinearMemoryController
from ckptwrap.strategies.graphs import MetaInfoProp, chen_greedy, chen_sqrtn
from ckptwrap.strategies.layers import CheckpointStrategy, GradientCheckpointer, checkpoint_sequential
from ckptwrap.strategies.pipeline import GradientCheckpointConfig, PipelineGradientCheckpointConfig
from ckptwrap.verification import verify
from ckptwrap.wrapper import apply_checkpointing, checkpoint, checkpoint_wrapper, remove_checkpointing

__all__ = [
    "BudgetError",
    "CheckpointError",
    "CheckpointStrategy",
    "ElasticModuleMixin",
    "GradientCheckpointConfig",
    "GradientCheckpointer",
    "LinearMemoryController",
    "MetaInfoProp",
    "OffloadError",
    "PipelineGradientCheckpointConfig",
    "Plan",
    "PlanError",
    "Profile",
    "ReplayError",
    "apply_checkpointing",
    "autofit",
    "checkpoint",
    "checkpoint_sequential",
    "checkpoint_wrapper",
    "chen_greedy",
    "chen_sqrtn",
    "disable_checkpointing",
    "enable_checkpointing",
    "fit",
    "is_checkpointing",
    "is_recomputing",
    "plot",
    "profile",
    "remove_checkpointing",
    "verify",
]
