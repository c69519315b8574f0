"""Tells when a plan from `fit` no longer holds, by measuring the first step after its model has changed."""

import logging
import threading
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ckptwrap import _compat
from ckptwrap._pickling import pickled_as
from ckptwrap.block_strategy import REPLAYED
from ckptwrap.measure.live.describing import ModelIndex
from ckptwrap.measure.live.step import LiveCall, LiveStep
from ckptwrap.modules.blocks import named_parts
from ckptwrap.modules.routing import attach, behaviour_of, call_in_own_frame
from ckptwrap.planning.sizes import format_bytes
from ckptwrap.wrapper import Wrapper, must_run_unwrapped

_logger = logging.getLogger("ckptwrap")

_MOST_STATES = 64
_CAUTION = 2  # replaying a block frees less than it held, where its own backward sets the peak
_CHANGES = ("switched between train() and eval()", "given other trainable weights", "compiled")

State = tuple[bytes, bytes, bool]  # in the order of `_CHANGES`


class _Inside(threading.local):
    """Whether this thread is in a call that a guard has looked at."""

    is_set = False


_inside = _Inside()


def _state_of(module: nn.Module, is_compiled: bool) -> State:
    state = ModelIndex.of(module).state()
    return state.modes, state.trainable, is_compiled or state.is_compiled


@pickled_as("plan guard")
@dataclass(eq=False)
class PlanGuard:
    """The behaviour of a module that holds a plan's blocks. It measures a step in any state but `states`."""

    path: str
    budget_bytes: int
    held_bytes: dict[str, int]  # by each block
    reserve_bytes: int  # to free if the plan, made eagerly, is compiled
    variant: int  # tells the compiler's graphs for one plan from those for another
    states: list[State]  # in a trial there are none, and nothing is measured
    tightened_for: State | None = None

    @_compat.frame_skipped
    def around(self, module: nn.Module, run: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or _inside.is_set or not (self.states and torch.is_grad_enabled()):
            return run(module, *args, **kwargs)
        check = self._begin(module, bool(_compat.compiler_callback()))
        try:
            _inside.is_set = True
            result = run(module, *args, **kwargs)
        except BaseException as error:
            if check is not None:
                check.end(None, error)
            raise
        finally:
            _inside.is_set = False
        if check is not None:
            check.end(result, None)
        return result

    @_compat.frame_skipped
    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or not _compat.compiler_callback():
            return forward(module, *args, **kwargs)
        return call_in_own_frame(module, forward, args, kwargs, self.variant)

    @_compat.never_compiled
    def _begin(self, module: nn.Module, is_compiled: bool) -> "_Check | None":
        if (check := _Check.under_way.get(self)) is not None:
            check.settle()
        if self not in _Check.under_way:
            try:
                state = _state_of(module, is_compiled)
            except ValueError:  # it has been spread over devices, which no budget covers
                return None
            if state in self.states or len(self.states) > _MOST_STATES:
                return None
            if must_run_unwrapped() or _compat.backward_id() != -1 or _compat.is_replica(module):
                return None
            if state[2] and not any(known[2] for known in self.states):
                if count := _replay_more(module, self, self.reserve_bytes):
                    _logger.info("The model was compiled after planning, so %d more blocks are replayed whole.", count)
                self.reserve_bytes = 0
            _Check.under_way[self] = _Check(self, module, state)
        return _Check.under_way[self].begin()


def accept_state(model: nn.Module, is_compiled: bool = False) -> None:
    """Tell the model's guards that its plan was made for it as it is now."""
    for part in model.modules():
        if isinstance(guard := behaviour_of(part), PlanGuard):
            try:
                modes, trainable, _ = _state_of(part, False)
            except ValueError:
                continue
            guard.states.append((modes, trainable, is_compiled))


class _Check:
    """One measured step."""

    under_way: "dict[PlanGuard, _Check]" = {}  # noqa: RUF012

    def __init__(self, guard: PlanGuard, module: nn.Module, state: State) -> None:
        self._guard, self._state, self._module = guard, state, weakref.ref(module)
        self._step = LiveStep(ModelIndex.of(module), self)
        self._step.measure()

    def begin(self) -> "_Check | None":
        if self._step.running is not None:  # on another thread
            return None
        self._step.begin(LiveCall())
        return self

    @_compat.never_compiled
    def end(self, result: Any, error: BaseException | None) -> None:
        assert self._step.running is not None
        self._step.end(self._step.running, result) if error is None else self._step.fail(error)
        self.settle()

    def before_backward(self, calls: list[Any], outside: list[Any], retains_graph: bool) -> None:
        pass

    def after_backward(self, calls: list[Any]) -> None:
        self.settle()

    def settle(self) -> None:
        step, guard = self._step, self._guard
        if step.running is not None:
            return
        step.take_finished()
        if step.calls:
            return
        del self.under_way[guard]
        step.close()
        if step.has_failed or step.meter is None:
            return
        peak, module = step.meter.finish(), self._module()
        if not step.has_backward or peak <= guard.budget_bytes or module is None:
            guard.states.append(self._state)
            return
        if self._state == guard.tightened_for:  # and still over
            _replay_more(module, guard, sum(guard.held_bytes.values()))
            guard.states.append(self._state)
            return
        guard.tightened_for = self._state
        changes = [change for change, then, now in zip(_CHANGES, guard.states[0], self._state) if then != now]
        if not (count := _replay_more(module, guard, _CAUTION * (peak - guard.budget_bytes))):
            guard.states.append(self._state)
        warnings.warn(
            f"a step of {type(module).__name__} peaked at {format_bytes(peak)}, over its plan's budget of "
            f"{format_bytes(guard.budget_bytes)}. Since planning, the model has been {' and '.join(changes)}. "
            + (f"From now on {count} more of its blocks are replayed whole. " if count else "")
            + "Call fit again as it is now, on the largest batch, or use autofit.",
            stacklevel=2,
        )


def _replay_more(module: nn.Module, guard: PlanGuard, nbytes: int) -> int:
    """Replay the first blocks that hold anything, until this much is freed. Returns how many."""
    count = 0
    for name, block in named_parts(module).items():
        path = f"{guard.path}.{name}" if guard.path else name
        if nbytes > 0 and (held := guard.held_bytes.get(path, 0)):
            strategy = getattr(behaviour_of(block), "strategy", REPLAYED)
            attach(block, Wrapper(strategy._replace(wrapped=True, keep=None), path))
            nbytes, count, guard.held_bytes[path] = nbytes - held, count + 1, 0
    return count
