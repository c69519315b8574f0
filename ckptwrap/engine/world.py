"""The one rule: a replay sees the world as it was on entry, and what it does to that world is thrown away."""

import contextvars
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap import _compat, contexts
from ckptwrap.engine import ambient, generators, quiet
from ckptwrap.engine.blueprint import Build
from ckptwrap.engine.habits import habits_of
from ckptwrap.engine.slots import Input, Shared, Slots
from ckptwrap.engine.survey import Survey


def unbind(function: Any, args: tuple, kwargs: dict[str, Any]) -> tuple[Callable, tuple, dict[str, Any]]:
    """Turn what a partial or a bound method carries into plain arguments."""
    while True:
        if type(function) is functools.partial:
            function, args, kwargs = function.func, (*function.args, *args), {**function.keywords, **kwargs}
        elif type(function) is types.MethodType:
            function, args = function.__func__, (function.__self__, *args)
        else:
            return function, args, kwargs


def enclosed(function: Callable) -> Iterator[Any]:
    """The modules and generators that a function closes over, as in `lambda x: self.block(x)`."""
    for cell in function.__closure__ or () if type(function) is types.FunctionType else ():
        try:
            value = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
        if isinstance(value, (nn.Module, *generators.EXPLICIT_TYPES)):
            yield value


class World:
    """A call, with its arguments, modules, generators and ambient settings as they are now.

    `module` is given when `function` is that module's `forward`, and is then also its first argument.
    """

    def __init__(
        self,
        function: Callable,
        args: tuple,
        kwargs: dict[str, Any],
        module: nn.Module | None,
        copy_inputs: bool,
        resident: bool,
    ) -> None:
        captured = [] if module is not None else list(enclosed(function))
        owner = module
        if owner is None:
            owner = next((value for value in (function, *args, *captured) if isinstance(value, nn.Module)), None)
        code = getattr(function, "__code__", None)
        self.habits = habits = habits_of(owner if owner is not None else code or function)
        mode = code if module is None else None, owner is not None and owner.training
        self.slots = Slots(self.habits, mode, copy_inputs, resident)

        self._quiet = None
        if module is not None and resident and not (self.slots.first_call or habits.restless or habits.writes):
            self._quiet = quiet.snapshot(module, self.slots.devices)
            habits.restless = self._quiet is None

        survey = Survey(self.slots, module)
        self._enclosed = [survey.describe(value, "a closure") for value in captured] if captured else ()
        self._function = function if module is not None else survey.describe(function, "the function")
        self._args = []
        for index, value in enumerate(args, 0 if module is None else -1):
            is_quiet = self._quiet is not None and value is module
            self._args.append(self._quiet if is_quiet else survey.describe_argument(value, f"argument {index}"))
        self._kwargs = {}
        for name, value in kwargs.items():
            self._kwargs[name] = survey.describe_argument(value, name)
        self._variables = []
        for variable, value in contextvars.copy_context().items():
            # Libraries collect outputs in plain containers that they keep in context variables.
            is_container = type(value) in (dict, list)
            self._variables.append(
                (variable, survey.describe_argument(value, variable.name) if is_container else value)
            )
        cache = _compat.parametrization_cache()
        self._cache = None if cache is None else survey.describe(cache, "a cached parametrization")
        self._modules, self._sources = survey.modules, survey.generators
        self._states: list = []
        self._settings: list = []
        self._disabled = contexts.state.disabled

    @property
    def is_sharded(self) -> bool:
        """Whether its weights are only in place once FSDP has seen backward reach this call."""
        moved = (_compat.is_moved_by_fsdp(slot.attributes) for slot in self.slots.all if isinstance(slot, Shared))
        return any(module.sharded for module in self._modules) or any(moved)

    def note_surroundings(self, *, torch_generators: bool = True) -> None:
        """Call last before forward."""
        self._sources += generators.global_sources(self.slots.devices, of_torch=torch_generators)
        self._states = generators.read_states(self._sources)
        self._settings = ambient.OF_FORWARD.read()

    def settle(self) -> bool:
        """Call after forward. False if it has destroyed something that a replay would need."""
        for module in self._modules:
            module.find_counts()
            self.habits.restless |= module.counts is not None
        if self._quiet is not None and not (self._quiet.is_untouched() and self._quiet.changed_weight() is None):
            self.habits.restless = True
            self.slots.settle()
            return False
        return self.slots.settle()

    def first_change(self) -> str | None:
        """Names a tensor whose value on entry is lost."""
        if self._quiet is not None and (name := self._quiet.changed_weight()) is not None:
            return f"its parameter '{name}'"
        slot = self.slots.first_changed()
        return None if slot is None else f"its {slot.role} '{slot.name}'"

    def enter(self, build: Build) -> Callable[[], Any]:
        """Bring the world back until `build` is left, and return the call."""
        if torch.is_inference_mode_enabled():
            build.enter_context(torch.inference_mode(False))
        build.callback(_switch, *_switch(True, self._disabled, True, True, False))
        if self._cache is not None or _compat.parametrization_cache() is not None:
            cache = (0, {}) if self._cache is None else (1, build(self._cache))
            build.callback(_compat.swap_parametrization_cache, *_compat.swap_parametrization_cache(*cache))
        build.callback(ambient.OF_FORWARD.write, ambient.OF_FORWARD.write(self._settings))
        torch.autocast_increment_nesting()
        build.callback(_leave_autocast)
        for value in self._enclosed:
            build(value)
        function, args = build(self._function), [*map(build, self._args)]
        kwargs = build.fill({}, self._kwargs)
        context = contextvars.Context()
        for variable, value in self._variables:
            context.run(variable.set, build(value))
        build.callback(generators.write_states, self._sources, generators.write_states(self._sources, self._states))
        return functools.partial(context.run, function, *args, **kwargs)

    def take_inputs(self) -> dict[Input, Tensor]:
        inputs, self.slots.inputs = self.slots.inputs, {}
        return inputs


def _switch(grad: bool, disabled: bool, checkpointing: bool, recomputing: bool, recording: bool) -> tuple[bool, ...]:
    """Set this thread's switches, and return what they were."""
    state = contexts.state
    earlier = torch.is_grad_enabled(), state.disabled, state.checkpointing, state.recomputing, state.recording
    _compat.set_grad_enabled(grad)
    state.disabled, state.checkpointing = disabled, checkpointing
    state.recomputing, state.recording = recomputing, recording
    return earlier


def _leave_autocast() -> None:
    if torch.autocast_decrement_nesting() == 0:
        torch.clear_autocast_cache()
