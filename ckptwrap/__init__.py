"""Exact activation checkpointing for PyTorch. The names listed here and in `ckptwrap.nn` are the public ones."""

from ckptwrap import _released
from ckptwrap.adaptive.autofit import autofit
from ckptwrap.adaptive.status import Status, status
from ckptwrap.contexts import disable_checkpointing, enable_checkpointing, is_checkpointing, is_recomputing
from ckptwrap.dry_run.estimate import estimate
from ckptwrap.dry_run.result import Estimate
from ckptwrap.errors import BudgetError, CheckpointError, OffloadError, PlanError, ReplayError
from ckptwrap.measure.verification import verify
from ckptwrap.planning.fit import fit
from ckptwrap.planning.plan import Plan
from ckptwrap.planning.profile import Profile, profile
from ckptwrap.report.plots import plot
from ckptwrap.strategies.elastic.controller import LinearMemoryController
from ckptwrap.strategies.elastic.mixin import ElasticModuleMixin
from ckptwrap.strategies.fx.chen import MetaInfoProp, chen_greedy, chen_sqrtn
from ckptwrap.strategies.layers.checkpointer import CheckpointStrategy, GradientCheckpointer, checkpoint_sequential
from ckptwrap.strategies.pipeline.config import GradientCheckpointConfig, PipelineGradientCheckpointConfig
from ckptwrap.wrapper import apply_checkpointing, checkpoint, checkpoint_wrapper, remove_checkpointing

__version__ = "0.3.0"

_released.install()

__all__ = [
    "BudgetError",
    "CheckpointError",
    "CheckpointStrategy",
    "ElasticModuleMixin",
    "Estimate",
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
    "Status",
    "apply_checkpointing",
    "autofit",
    "checkpoint",
    "checkpoint_sequential",
    "checkpoint_wrapper",
    "chen_greedy",
    "chen_sqrtn",
    "disable_checkpointing",
    "enable_checkpointing",
    "estimate",
    "fit",
    "is_checkpointing",
    "is_recomputing",
    "plot",
    "profile",
    "remove_checkpointing",
    "status",
    "verify",
]
