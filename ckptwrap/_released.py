"""Lets pickles of earlier releases open, by pointing the import paths that they hold at today's code.

Pickle imports a package before its submodule, so a module that is gone can be an entry in `sys.modules`. Since 0.2.0 a
pickled model holds none of these paths (see `_pickling`), but a public function or its result does.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

from ckptwrap import _compat
from ckptwrap.adaptive.autofit import Autofit, AutofitBlock, autofit
from ckptwrap.adaptive.planners import AutofitOptions
from ckptwrap.adaptive.status import Status, status
from ckptwrap.block_strategy import UNWRAPPED, BlockStrategy
from ckptwrap.chunked import ChunkedHead
from ckptwrap.dry_run.estimate import estimate
from ckptwrap.dry_run.result import Alternative, Estimate
from ckptwrap.measure.verification import Verification, verify
from ckptwrap.modules import routing
from ckptwrap.planning.budget import Limit
from ckptwrap.planning.fit import fit
from ckptwrap.planning.profile import BlockProfile, OperatorProfile, Profile, profile
from ckptwrap.report.plots import plot
from ckptwrap.strategies.elastic.controller import LinearMemoryController
from ckptwrap.strategies.elastic.mixin import ElasticModuleMixin
from ckptwrap.strategies.elastic.ratios import MeasuredStep
from ckptwrap.strategies.fx.chen import chen_greedy, chen_sqrtn
from ckptwrap.strategies.fx.node_sizes import MetaInfoProp
from ckptwrap.strategies.fx.segments import Segment, SegmentRegion
from ckptwrap.strategies.layers.checkpointer import CheckpointStrategy, GradientCheckpointer, checkpoint_sequential
from ckptwrap.strategies.layers.memory_based import GroupSizes, MeasuringWrapper
from ckptwrap.strategies.pipeline.config import GradientCheckpointConfig, PipelineGradientCheckpointConfig
from ckptwrap.wrapper import Wrapper


def _converted_by(convert: Callable[..., Any]) -> type:
    """Return a stand-in for an old class. Unpickling turns its instance into what `convert` makes of the fields."""

    class Old:
        def __setstate__(self, fields: dict[str, Any]) -> None:
            new = convert(**fields)
            vars(self).update(vars(new))
            self.__class__ = type(new)

    return Old


def _wrapper(keep: Any, tier: Any, chain: int = 0, copy_inputs: bool = False, **others: Any) -> Wrapper:
    return Wrapper(BlockStrategy(True, keep, tier, chain, copy_inputs), **others)


class _Unwrapped(Wrapper):
    """Stands in for the behaviour that 0.1.0 gave an unwrapped block.

    That class had no fields, so pickle calls no `__setstate__`. Protocols 0 and 1 skip `__new__` too, and then the
    class attribute applies.
    """

    strategy = UNWRAPPED

    def __new__(cls) -> Any:
        return Wrapper(UNWRAPPED)


def _same_names(*targets: Any) -> dict[str, Any]:
    return {target.__name__: target for target in targets}


NAMES: dict[str, dict[str, Any]] = {
    "patching": {"_unpickle": routing.blank_module, "_rebuild": routing.rebuilt_module},
    "wrapper": {"Checkpointing": _converted_by(_wrapper)},
    "chunked.head": _same_names(ChunkedHead),
    "planning.plan": {"Unwrapped": _Unwrapped},
    "planning.budget": _same_names(Limit),
    "planning.autofitting": {
        "Pilot": Autofit,
        "Steered": _converted_by(lambda pilot, name: AutofitBlock(pilot, name)),
        "Settings": AutofitOptions,
        "autofit": autofit,
    },
    "strategies.measured": {
        "Ledger": GroupSizes,
        "Measuring": _converted_by(lambda ledger, units, how: MeasuringWrapper(ledger, units, how)),
    },
    "strategies.graph_segments": _same_names(Segment, SegmentRegion),
    "strategies.elastic_controller": _same_names(LinearMemoryController),
    "strategies.elastic_bounds": {"Sample": MeasuredStep},
    # Public names and their results, which a model or a run's configuration may hold.
    "planning.auto": {},
    "planning.auto.autofit": _same_names(autofit),
    "planning.auto.status": _same_names(Status, status),
    "planning.dry": {},
    "planning.dry.estimate": _same_names(estimate),
    "planning.dry.result": _same_names(Estimate, Alternative),
    "verification": _same_names(Verification, verify),
    "planning.fitting": _same_names(fit),
    "planning.profiling": _same_names(Profile, BlockProfile, OperatorProfile, profile),
    "plotting": _same_names(plot),
    "strategies.layers": _same_names(CheckpointStrategy, GradientCheckpointer, checkpoint_sequential),
    "strategies.graphs": _same_names(chen_greedy, chen_sqrtn),
    "strategies.graph_sizes": _same_names(MetaInfoProp),
    "strategies.fx.sizes": _same_names(MetaInfoProp),
    "strategies.elastic": _same_names(ElasticModuleMixin),
    "strategies.pipeline": _same_names(GradientCheckpointConfig, PipelineGradientCheckpointConfig),
}


def install() -> None:
    for path, names in NAMES.items():
        module = f"ckptwrap.{path}"
        vars(sys.modules.setdefault(module, types.ModuleType(module))).update(names)
    # `torch.load` knows an allowed class by its present path only. These classes hold plain settings.
    _compat.allow_loading(
        [
            (target, f"ckptwrap.{path}.{name}")
            for path in ("strategies.layers", "strategies.pipeline")
            for name, target in NAMES[path].items()
            if isinstance(target, type)
        ]
    )
