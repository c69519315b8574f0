"""`autofit`: `fit` for a loop that we do not own. Every plan gives the same bits, so each batch can have its own."""

import functools
import os
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap._pickling import pickled_as
from ckptwrap.block_strategy import REPLAYED, UNWRAPPED
from ckptwrap.chunked import ChunkedHead
from ckptwrap.contexts import is_recomputing
from ckptwrap.errors import CheckpointError
from ckptwrap.measure.live import leaves_in
from ckptwrap.measure.meter import device_of
from ckptwrap.measure.trace import Trace
from ckptwrap.measure.tracing.live_trace import LiveTrace
from ckptwrap.measure.tracing.tracer import TracedBlock
from ckptwrap.modules.blocks import Selector, blocks_to_plan, named_parts, require_module
from ckptwrap.modules.routing import Behaviour
from ckptwrap.offload import resolve_tier
from ckptwrap.planning.budget import Budget, Limit, check_optimizer, parse_budget
from ckptwrap.planning.fit import tier_model
from ckptwrap.planning.heads import chunkable_heads
from ckptwrap.planning.model import costs
from ckptwrap.planning.model.analysis import Analysis
from ckptwrap.planning.model.candidates import Candidates, candidates_for
from ckptwrap.planning.model.forecast import TracedBatch, forecast, volume
from ckptwrap.planning.model.growth import Shapes
from ckptwrap.planning.model.table import Solution, Table
from ckptwrap.planning.model.tabulation import table_for
from ckptwrap.planning.sizes import format_bytes
from ckptwrap.wrapper import Wrapper, must_run_unwrapped, wrap

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_MARGIN = 0.02  # of the budget. Unlike `fit`, this cannot measure a plan before a real step depends on it.
_MOST_TRACES = 32
_MOST_CHOICES = 4096
_STALE_CANDIDATES = 1.5  # what is worth keeping shifts as batches grow
_UNWRAPPED = Wrapper(UNWRAPPED)
_ALL_REPLAYED = Solution({}, 0, costs.Cost(), {})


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
    options = AutofitOptions(parse_budget(budget), minimize, resolve_tier(offload))
    costs.objective_named(minimize)
    check_optimizer(optimizer)
    parts, found = named_parts(model), blocks_to_plan(model, blocks)
    root = Autofit(options, "" in found, optimizer)
    behaviours: dict[int, Behaviour] = {id(block): AutofitBlock(root, name) for name, block in found.items()}
    if not exact:
        heads, notes = chunkable_heads(model, found)
        behaviours |= {id(parts[name]): ChunkedHead() for name in heads}
        for note in notes:
            warnings.warn(note, stacklevel=2)
    behaviours[id(parts[""])] = root
    for module in model.modules():
        wrap(module, behaviours.get(id(module)))
    return model


@pickled_as("autofit options")
@dataclass(frozen=True)
class AutofitOptions:
    """The arguments of `autofit` that a pickled model keeps."""

    limit: Limit
    minimize: str
    tier: str | None


@pickled_as("autofit block")
@dataclass(frozen=True)
class AutofitBlock:
    """A block's behaviour under `autofit`: whatever `root` has chosen for this step."""

    root: "Autofit"
    name: str

    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        choose = self.root.choose
        if choose is None and not torch.compiler.is_compiling() and module.training and torch.is_grad_enabled():
            self.root.warn_of_bypass(self.name)
        behaviour = Wrapper(path=self.name, training_only=True) if choose is None else choose(self.name)
        return behaviour.call(module, forward, args, kwargs)


@pickled_as("autofit")
class Autofit:
    """The model's behaviour under `autofit`. What it learns belongs to this process, and is not pickled or copied."""

    def __init__(self, options: AutofitOptions, is_block: bool, optimizer: Any = None) -> None:
        self._options, self._is_block, self._optimizer = options, is_block, optimizer
        self.choose: Callable[[str], Behaviour] | None = None  # during the model's forward
        self._planners: dict[Hashable, _BatchPlanner] = {}
        self._live: LiveTrace | None = None
        self._budget_bytes: int | None = None
        self._has_warned = self._was_bypassed = False

    def __getstate__(self) -> dict[str, Any]:
        return {"options": self._options, "is_block": self._is_block}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Autofit.__init__(self, **state)

    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if _compat.is_replica(module):
            raise CheckpointError(
                f"autofit cannot plan for {type(module).__name__} under DataParallel, whose threads would share one "
                "plan. Use DDP (start the job with torchrun), or one GPU."
            )
        run = functools.partial(forward, module, *args, **kwargs)
        if self._is_block:
            run = functools.partial(AutofitBlock(self, "").call, module, forward, args, kwargs)
        if torch.compiler.is_compiling() or self.choose is not None:
            return run()
        if not torch.is_grad_enabled() or must_run_unwrapped() or not any(part.training for part in module.modules()):
            return self._run_with(run, lambda _: _UNWRAPPED)
        return self._step(module, run, args, kwargs)

    def _run_with(self, run: Callable[[], Any], choose: Callable[[str], Behaviour]) -> Any:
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
        if kind not in self._planners:
            device = device_of(model)
            self._planners[kind] = _BatchPlanner(self._options, device)
            if self._budget_bytes is None:
                self._budget_bytes = self._options.limit.in_bytes(model, device, self._optimizer, assume_adam=True)
        planner = self._planners[kind]
        choice = planner.choose(shapes, self._budget_bytes or 0)
        self._warn_if_over(choice.floor_bytes)

        def wrapper_for(name: str) -> Wrapper:
            return Wrapper(choice.solution.strategy_of(name, self._options.tier), name)

        if not choice.is_traced:
            return self._run_with(run, wrapper_for)
        live = self._live = LiveTrace(model, planner.device, functools.partial(self._learn, planner, shapes))
        return live.forward(
            lambda: self._run_with(run, lambda name: TracedBlock(live.tracer, _whole(wrapper_for(name))))
        )

    def _learn(self, planner: "_BatchPlanner", shapes: Shapes, trace: Trace) -> None:
        analysis, share = Analysis(trace), self._options.limit.share
        if share is not None:
            self._budget_bytes = max(self._budget_bytes or 0, int(share * analysis.memory({}).max()))
        self._live = None
        self._warn_if_over(planner.learn(shapes, analysis).floor_bytes())

    def warn_of_bypass(self, name: str) -> None:
        if not (self._was_bypassed or is_recomputing() or must_run_unwrapped()):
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


class _Choice(NamedTuple):
    """How one step runs."""

    solution: Solution = _ALL_REPLAYED
    is_traced: bool = False
    floor_bytes: int = 0  # if that may be over the budget


class _BatchPlanner:
    """Plans for the batches of one kind of step, from the traces of a few."""

    def __init__(self, options: AutofitOptions, device: torch.device) -> None:
        self.device = device
        self._objective, self._tier = costs.objective_named(options.minimize), tier_model(options.tier, device)
        self._batches: list[TracedBatch] = []
        self._candidates: Candidates = {}
        self._candidates_volume = 0.0
        self._tables: dict[Shapes, Table] = {}
        self._choices: dict[tuple[Shapes, int], Solution] = {}

    def learn(self, shapes: Shapes, analysis: Analysis) -> Table:
        if volume(shapes) > _STALE_CANDIDATES * self._candidates_volume:
            self._candidates = candidates_for(analysis.trace, [self._objective.of_operator])
            self._candidates_volume = volume(shapes)
            self._tables.clear()

        def table() -> Table:
            if shapes not in self._tables:
                self._tables[shapes] = table_for(analysis.trace, self._candidates, analysis.baseline, self._tier)
            return self._tables[shapes]

        self._batches.append(TracedBatch(shapes, table))
        self._choices.clear()
        return table()

    def choose(self, shapes: Shapes, budget_bytes: int) -> _Choice:
        if not shapes:  # nothing tells the batch's size
            return _Choice()
        if not self._batches:
            return _Choice(is_traced=True)
        if (known := self._choices.get((shapes, budget_bytes))) is not None:
            return _Choice(known)
        target = int(budget_bytes * (1 - _MARGIN))
        bound, guess, is_loose = forecast(self._batches, shapes)
        solution = bound.solve(target, self._objective, rough=True)
        is_free = solution is not None and not any(strategy.wrapped for strategy in solution.strategies.values())
        if is_loose and not is_free and len(self._batches) < _MOST_TRACES:
            if (traced := _traceable(bound).solve(target, self._objective, rough=True)) is not None:
                return _Choice(traced, is_traced=True)
            if solution is None and _traceable(guess).floor_bytes() <= budget_bytes:
                return _Choice(is_traced=True)
        chosen = solution or guess.lowest()
        if len(self._choices) < _MOST_CHOICES:
            self._choices[shapes, budget_bytes] = chosen
        return _Choice(chosen, floor_bytes=0 if solution is not None else guess.floor_bytes())


def _traceable(table: Table) -> Table:
    """A traced call is replayed whole or keeps its activations."""
    return table.only(lambda _, strategy: strategy in (REPLAYED, UNWRAPPED))


def _whole(wrapper: Wrapper) -> Wrapper:
    """`wrapper` with one of the two strategies that a trace can run: replayed whole, or unwrapped."""
    return Wrapper(REPLAYED if wrapper.strategy.wrapped else UNWRAPPED, wrapper.path)
