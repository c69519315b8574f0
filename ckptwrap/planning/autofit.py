"""`autofit`: `fit` for a loop that we do not own. Every plan gives the same bits, so each batch can have its own."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.chunked import ChunkedHead
from ckptwrap.contexts import is_recomputing
from ckptwrap.errors import CheckpointError
from ckptwrap.measure.meter import device_of
from ckptwrap.measure.trace import Trace
from ckptwrap.measure.tracing.live import LiveTrace, leaves_in
from ckptwrap.measure.tracing.tracer import Traced
from ckptwrap.measure.trials import blocks_to_plan
from ckptwrap.modules.blocks import Selector, require_module
from ckptwrap.modules.routing import Behaviour
from ckptwrap.offload import resolve_tier
from ckptwrap.planning.budget import Budget, Limit, check_optimizer, parse_budget
from ckptwrap.planning.fit import tier_model
from ckptwrap.planning.heads import chunkable_heads
from ckptwrap.planning.identity import named_parts
from ckptwrap.planning.model import costs
from ckptwrap.planning.model.analysis import Analysis
from ckptwrap.planning.model.candidates import Menu, menu_for
from ckptwrap.planning.model.forecast import Sample, Shapes, forecast, volume
from ckptwrap.planning.model.table import UNWRAPPED, WHOLE, Table, Way
from ckptwrap.planning.model.tabulation import table_for
from ckptwrap.planning.plan import Unwrapped
from ckptwrap.planning.units import format_bytes
from ckptwrap.wrapper import Checkpointing, stands_aside, wrap

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_MARGIN = 0.02  # of the budget. Unlike `fit`, this cannot measure a plan before a real step depends on it.
_MOST_SAMPLES = 32
_MOST_CHOICES = 4096
_STALE_MENU = 1.5  # what is worth keeping shifts as batches grow


def autofit(
    model: ModuleT,
    budget: Budget = "auto",
    *,
    blocks: Selector | None = None,
    minimize: str = "time",
    offload: str | os.PathLike | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    exact: bool = True,
    progress: bool = True,
) -> ModuleT:
    """Keep each of the training steps that follow within `budget`, with a plan for its batch's size.

    The options are those of `fit`; there is no progress to show. The first step runs with every block checkpointed
    and is traced, as are a few later ones of new sizes. A share is one of the largest batch's unwrapped peak so far.
    A step is one call of `model` in training mode, and its backward. Other calls pass through untouched.
    """
    require_module(model, "model")
    settings = Settings(parse_budget(budget), minimize, resolve_tier(offload))
    costs.objective_named(minimize)
    check_optimizer(optimizer)
    parts, found = named_parts(model), blocks_to_plan(model, blocks)
    pilot = Pilot(settings, "" in found, optimizer)
    behaviours: dict[int, Behaviour] = {id(block): Steered(pilot, name) for name, block in found.items()}
    if not exact:
        heads, notes = chunkable_heads(model, found)
        behaviours |= {id(parts[name]): ChunkedHead() for name in heads}
        for note in notes:
            warnings.warn(note, stacklevel=2)
    behaviours[id(parts[""])] = pilot
    for module in model.modules():
        wrap(module, behaviours.get(id(module)))
    return model


@dataclass(frozen=True)
class Settings:
    """Pickled models hold this, `Limit`, `Pilot` and `Steered`, so their names and fields must stay."""

    limit: Limit
    minimize: str
    tier: str | None


@dataclass(frozen=True)
class Steered:
    """A block's behaviour: whatever the pilot has chosen for this step."""

    pilot: "Pilot"
    name: str

    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        choose = self.pilot.choose
        if choose is None and not torch.compiler.is_compiling() and module.training and torch.is_grad_enabled():
            self.pilot.warn_of_bypass(self.name)
        how = Checkpointing(training_only=True, path=self.name) if choose is None else choose(self.name)
        return how.call(module, forward, args, kwargs)


class Pilot:
    """The whole model's behaviour. What it has learnt belongs to this process, and is not pickled or copied."""

    def __init__(self, settings: Settings, is_block: bool, optimizer: Any = None) -> None:
        self._settings, self._is_block, self._optimizer = settings, is_block, optimizer
        self.choose: Callable[[str], Behaviour] | None = None  # during the model's forward
        self._learners: dict[Hashable, _Learner] = {}
        self._live: LiveTrace | None = None
        self._budget_bytes: int | None = None
        self._has_warned = self._was_bypassed = False

    def __reduce__(self) -> tuple:
        return Pilot, (self._settings, self._is_block)

    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if _compat.is_replica(module):
            raise CheckpointError(
                f"autofit cannot steer {type(module).__name__} under DataParallel, whose threads would share one "
                "plan. Use DDP (start the job with torchrun), or one GPU."
            )
        run = functools.partial(forward, module, *args, **kwargs)
        if self._is_block:
            run = functools.partial(Steered(self, "").call, module, forward, args, kwargs)
        if torch.compiler.is_compiling() or self.choose is not None:
            return run()
        if not torch.is_grad_enabled() or stands_aside() or not any(part.training for part in module.modules()):
            return self._steer(run, lambda _: Unwrapped())
        return self._step(module, run, args, kwargs)

    def _steer(self, run: Callable[[], Any], choose: Callable[[str], Behaviour]) -> Any:
        self.choose = choose
        try:
            return run()
        finally:
            self.choose = None

    @_compat.never_compiled
    def _step(self, model: nn.Module, run: Callable[[], Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if self._live is not None:
            self._live.close()
        kind, shapes = _describe_batch(model, args, kwargs)
        if kind not in self._learners:
            device = device_of(model)
            self._learners[kind] = _Learner(self._settings, device)
            if self._budget_bytes is None:
                self._budget_bytes = self._settings.limit.in_bytes(model, device, self._optimizer, assume_adam=True)
        learner = self._learners[kind]
        ways, traces, needed_bytes = learner.choose(shapes, self._budget_bytes or 0)
        self._warn_if_over(needed_bytes)

        def checkpointing(name: str) -> Checkpointing:
            way = ways.get(name, WHOLE)
            return Checkpointing(way.keep, self._settings.tier if way.offloaded else None, chain=way.chain, path=name)

        if not traces:
            return self._steer(run, lambda name: checkpointing(name) if ways.get(name, WHOLE).wrapped else Unwrapped())
        live = self._live = LiveTrace(model, learner.device, functools.partial(self._learn, learner, shapes))
        return live.forward(
            lambda: self._steer(
                run, lambda name: Traced(live.tracer, Checkpointing(path=name), ways.get(name, WHOLE).wrapped)
            )
        )

    def _learn(self, learner: "_Learner", shapes: Shapes, trace: Trace) -> None:
        analysis, share = Analysis(trace), self._settings.limit.share
        if share is not None:
            self._budget_bytes = max(self._budget_bytes or 0, int(share * analysis.memory({}).max()))
        self._live = None
        self._warn_if_over(learner.learn(shapes, analysis).floor_bytes())

    def warn_of_bypass(self, name: str) -> None:
        if not (self._was_bypassed or is_recomputing() or stands_aside()):
            self._was_bypassed = True
            warnings.warn(
                f"block '{name}' ran outside the forward of the model that autofit was given, so it is replayed "
                "whatever the budget. Call autofit on the module that your loop calls.",
                stacklevel=2,
            )

    def _warn_if_over(self, needed_bytes: int) -> None:
        if not self._has_warned and self._budget_bytes is not None and needed_bytes > self._budget_bytes:
            self._has_warned = True
            warnings.warn(
                f"this batch needs about {format_bytes(needed_bytes)} at the floor, which is over the budget of "
                f"{format_bytes(self._budget_bytes)}. Such batches run at the floor. Raise the budget, shorten them, "
                "or try exact=False.",
                stacklevel=2,
            )


def _describe_batch(model: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[Hashable, Shapes]:
    """What must be equal for two steps to be comparable, and the sizes in which they may differ."""
    leaves = [leaf for value in (*args, *kwargs.values()) for leaf in leaves_in(value)]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor) and not leaf.is_nested]
    device_type = tensors[0].device.type if tensors else "cpu"
    kind = (
        tuple(kwargs),
        tuple((tensor.dtype, tensor.dim(), tensor.device) for tensor in tensors),
        tuple(leaf for leaf in leaves if isinstance(leaf, bool)),
        torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type),
        sum(parameter.requires_grad for parameter in model.parameters()),
    )
    return kind, tuple(tuple(tensor.shape) for tensor in tensors)


class _Learner:
    """Chooses for one kind of step."""

    def __init__(self, settings: Settings, device: torch.device) -> None:
        self.device = device
        self._objective, self._tier = costs.objective_named(settings.minimize), tier_model(settings.tier, device)
        self._samples: list[Sample] = []
        self._menu: Menu = {}
        self._menu_volume = 0
        self._tables: dict[Shapes, Table] = {}
        self._choices: dict[tuple[Shapes, int], dict[str, Way]] = {}

    def learn(self, shapes: Shapes, analysis: Analysis) -> Table:
        if volume(shapes) > _STALE_MENU * self._menu_volume:
            self._menu = menu_for(analysis.trace, [self._objective.of_operator])
            self._menu_volume = volume(shapes)
            self._tables.clear()

        def table() -> Table:
            if shapes not in self._tables:
                self._tables[shapes] = table_for(analysis.trace, self._menu, analysis.baseline, self._tier)
            return self._tables[shapes]

        self._samples.append(Sample(shapes, table))
        self._choices.clear()
        return table()

    def choose(self, shapes: Shapes, budget_bytes: int) -> tuple[dict[str, Way], bool, int]:
        """Each block's way, whether to trace this step, and its floor if that may be over the budget."""
        if not shapes:  # nothing tells the batch's size
            return {}, False, 0
        if not self._samples:
            return {}, True, 0
        if (known := self._choices.get((shapes, budget_bytes))) is not None:
            return known, False, 0
        target = int(budget_bytes * (1 - _MARGIN))
        bound, guess, is_loose = forecast(self._samples, shapes)
        solution = bound.solve(target, self._objective, rough=True)
        is_free = solution is not None and not any(way.wrapped for way in solution.ways.values())
        if is_loose and not is_free and len(self._samples) < _MOST_SAMPLES:
            if (traced := _traceable(bound).solve(target, self._objective, rough=True)) is not None:
                return traced.ways, True, 0
            if solution is None and _traceable(guess).floor_bytes() <= budget_bytes:
                return {}, True, 0
        ways = (solution or guess.lowest()).ways
        if len(self._choices) < _MOST_CHOICES:
            self._choices[shapes, budget_bytes] = ways
        return ways, False, 0 if solution is not None else guess.floor_bytes()


def _traceable(table: Table) -> Table:
    """A traced call is replayed whole or keeps its activations."""
    return table.only(lambda _, way: way in (WHOLE, UNWRAPPED))
