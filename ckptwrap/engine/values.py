"""The contents of storages, and the recorded operators that can compute them again.

Views are not recorded: an argument is a storage's contents plus a layout. A write in place makes a new value.
Ownership does the bookkeeping. Saved tensors own values, values own the step that makes them, and steps own what
they read, so whatever backward can no longer need is freed at once.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import ambient, generators, masks, memory, messages, operators


class Value:
    __slots__ = (
        "__weakref__",
        "alias",
        "changed",
        "index",
        "mask_dtype",
        "nbytes",
        "packed",
        "step",
        "storage",
        "ticket",
        "uses",
    )

    def __init__(self, index: int, nbytes: int) -> None:
        self.index, self.nbytes = index, nbytes
        self.uses = 0
        # It comes back from the first of these that it has.
        self.storage: torch.UntypedStorage | None = None
        self.ticket: Any = None
        self.packed: Tensor | None = None
        self.step: Step | None = None
        self.mask_dtype: torch.dtype | None = None  # of what `packed`, or the ticket, unpacks to
        self.changed: Callable[[], bool] | None = None  # for a storage that others can write
        self.alias: tuple[Tensor, memory.Layout] | None = None  # on `storage`: making one costs more than an operator

    def view(self, storage: torch.UntypedStorage, layout: memory.Layout) -> Tensor:
        if self.alias is not None and self.alias[1] == layout:
            return self.alias[0]
        return memory.view_of(storage, layout)

    def restore(self) -> None:
        """Bring it back from its tier or its bits."""
        tensor = self.packed if self.ticket is None else self.ticket.get()
        assert tensor is not None
        if self.mask_dtype is not None:
            tensor = masks.unpack(tensor, self.mask_dtype)
        self.storage = tensor.untyped_storage()


class Argument:
    """A tensor that a step reads. Without a value, any contents will do."""

    __slots__ = ("blank", "layout", "value")

    def __init__(self, value: Value | None, layout: memory.Layout, blank: tuple[int, torch.device] | None = None):
        self.value, self.layout, self.blank = value, layout, blank


class Step:
    """One operator call. `results` are its new values, by position among what it returns and then what it writes."""

    __slots__ = ("args", "draw", "func", "index", "kwargs", "reads", "results", "settings", "writes")

    def __init__(self, index: int, func: Any) -> None:
        self.index, self.func = index, func
        self.args: list = []
        self.kwargs: dict[str, Any] = {}
        self.reads: list[Value] = []
        self.writes: list[Argument] = []
        self.results: list[tuple[int, weakref.ref[Value]]] = []
        self.settings: list = []
        self.draw: tuple[generators.Source, Any] | None = None


def returned_tensors(result: Any) -> list:
    return [result] if isinstance(result, Tensor) else list(result) if isinstance(result, (tuple, list)) else []


class Recomputation:
    """Brings one value back, running only the steps between it and what is at hand.

    If the graph is retained, steps stay, and `borrowed` collects the values to let go of afterwards.
    """

    def __init__(self, name: str, borrowed: list[Value] | None) -> None:
        self._name, self._borrowed = name, borrowed
        self._settings: tuple[int, list] = (-1, [])

    def bring_back(self, value: Value) -> torch.UntypedStorage:
        if value.storage is None and (step := value.step) is not None:
            for read in step.reads:
                if read.storage is None:
                    pending = _steps_for(value)
                    break
            else:
                pending = [step]
            if _compat.reroutes_operators():
                with _compat.no_autocast(), _compat.no_function_modes():
                    self._run_all(pending)
            else:
                self._run_all(pending)
        return self._storage(value)

    def _run_all(self, pending: list[Step]) -> None:
        if self._settings[0] != (backward := _compat.backward_id()) or backward == -1:  # once per call and backward
            self._settings = backward, ambient.OF_KERNELS.read()
        in_force = settings = self._settings[1]
        try:
            while pending:
                if (wanted := pending[-1].settings) != in_force[: len(wanted)]:
                    ambient.OF_KERNELS.write(in_force := wanted + in_force[len(wanted) :])
                self._run(pending.pop())
        finally:
            if in_force is not settings:
                ambient.OF_KERNELS.write(settings)

    def _storage(self, value: Value) -> torch.UntypedStorage:
        if value.changed is not None and value.changed():
            raise messages.changed_before_backward(self._name, "an input, parameter, buffer or kept result")
        if value.storage is None:
            value.restore()
            self._finish(value)
        assert value.storage is not None
        if value.storage.nbytes() < value.nbytes:
            raise messages.storage_freed(self._name)
        return value.storage

    def _finish(self, value: Value) -> None:
        if self._borrowed is None:
            value.step = value.packed = value.ticket = None
        else:
            self._borrowed.append(value)

    def _build(self, item: Any, private: dict[object, torch.UntypedStorage]) -> Any:
        if type(item) is not Argument:
            return [self._build(part, private) for part in item] if type(item) is list else item
        storage = private.get(item.value or item)
        if storage is None and item.value is not None:
            return item.value.view(self._storage(item.value), item.layout)
        return memory.view_of(_blank(item) if storage is None else storage, item.layout)

    def _run(self, step: Step) -> None:
        private: dict[object, torch.UntypedStorage] = {}
        for written in step.writes:
            if (old := written.value) is None:
                private[written] = _blank(written)
            elif old not in private:
                storage = self._storage(old)
                if old.uses == 1 and old.changed is None and self._borrowed is None:
                    private[old] = storage  # nothing else can need it
                else:
                    private[old] = memory.copy_of(storage)

        args = []
        for item in step.args:
            args.append(self._build(item, private) if type(item) is Argument or type(item) is list else item)
        kwargs = step.kwargs and {name: self._build(item, private) for name, item in step.kwargs.items()}
        if step.draw is None:
            result = operators.known[id(step.func)].call(*args, **kwargs)
        else:
            source, state = step.draw
            earlier = generators.write_states([source], [state])
            try:
                result = step.func(*args, **kwargs)
            finally:
                generators.write_states([source], earlier)

        returned = [result] if type(result) is Tensor else returned_tensors(result)
        for position, reference in step.results:
            if (value := reference()) is None or value.step is not step or value.storage is not None:
                continue
            if position < len(returned):
                tensor = returned[position]
                value.storage = tensor.untyped_storage()
                value.alias = tensor, memory.layout_of(tensor)
            else:
                written = step.writes[position - len(returned)]
                value.storage = private[written.value or written]
            self._finish(value)


def _blank(argument: Argument) -> torch.UntypedStorage:
    assert argument.blank is not None
    nbytes, device = argument.blank
    return torch.empty(nbytes, dtype=torch.uint8, device=device).untyped_storage()


def _steps_for(value: Value) -> list[Step]:
    """Last to first."""
    steps: dict[int, Step] = {}
    wanted = [value]
    while wanted:
        value = wanted.pop()
        if value.storage is None and (step := value.step) is not None and step.index not in steps:
            steps[step.index] = step
            wanted += step.reads
    return [steps[index] for index in sorted(steps, reverse=True)]
