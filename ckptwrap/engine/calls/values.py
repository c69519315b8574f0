"""The contents of storages, and how one that was dropped is computed again.

A write in place makes a new value. Ownership does the bookkeeping: saved tensors own values, and values own those
that they are computed from, so whatever backward can no longer need is freed at once.
"""

import functools
import operator as builtin
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import messages
from ckptwrap.engine.calls import masks
from ckptwrap.engine.calls.layouts import Layout
from ckptwrap.engine.calls.templates import Blank, Operator, Read
from ckptwrap.snapshot import generators, memory
from ckptwrap.snapshot.nodes import Rewind

_version = _compat.unchecked_version
_order = builtin.attrgetter("order")


class Value:
    """It comes from the first that it has of `tensor`, `stored` and `operator`."""

    tensor: Tensor | None = None  # any tensor on its storage
    layout: Layout | None = None  # of that tensor
    version: int | None = None  # of that tensor, if others can write it
    changed: Callable[[], bool] | None = None  # a further check for that
    stored: Callable[[], Tensor] | None = None  # from its tier, or its bits

    operator: Operator | None = None
    reads: "list[Value]"
    order = 0  # of its operator in forward
    slot: int
    siblings: "list[weakref.ref[Value]] | None" = None  # its operator's other results
    state: Any = None  # of the generator

    readers = 0
    is_saved = False
    is_activation = True  # as against a weight or buffer, which stays in memory anyway

    def has_changed(self) -> bool:
        if self.version is not None and self.tensor is not None and _version(self.tensor) != self.version:
            return True
        return self.changed is not None and self.changed()

    def make_private(self) -> None:
        """Move a held value to a storage of its own, before another's write. One that has changed stays so."""
        if self.tensor is not None and not self.has_changed():
            self.tensor = memory.with_own_storage(self.tensor)
            self.version = self.changed = None


class Recomputation:
    """Brings values back, running only the operators between them and what is at hand.

    If the graph is retained, values keep their operators, and `borrowed` collects the ones to let go of afterwards.
    """

    def __init__(self, name: str, borrowed: list[Value] | None) -> None:
        self._name, self._borrowed = name, borrowed
        self._in_force: set[tuple] = set()  # settings; one backward does not change them

    def bring_back(self, value: Value) -> None:
        if value.stored is not None:
            self._restore(value)
            return
        for read in value.reads:
            if read.tensor is None:
                pending = _missing(value)
                break
        else:
            pending = [value]
        if not (_compat.reroutes_operators() or torch.is_grad_enabled()):
            while pending:
                self._run(pending.pop())
            return
        with _compat.no_function_modes(), _compat.no_autocast(), torch.no_grad():
            while pending:
                self._run(pending.pop())

    def _restore(self, value: Value) -> None:
        assert value.stored is not None
        if value.changed is not None and value.changed():
            raise self._changed()
        value.tensor, value.layout = value.stored(), None
        if self._borrowed is None:
            value.stored = None
        else:
            self._borrowed.append(value)

    def _changed(self) -> Exception:
        return messages.changed_before_backward(self._name, "an input, parameter, buffer or kept result")

    def _run(self, value: Value) -> None:
        if value.tensor is not None:  # a sibling's run has made it
            return
        operator, reads = value.operator, value.reads
        assert operator is not None
        for read in reads:
            if read.tensor is None:
                self._restore(read)
            elif read.version is not None or read.changed is not None:
                if read.has_changed():
                    raise self._changed()
                if not (read.is_activation or read.tensor.untyped_storage().nbytes() or not read.tensor.numel()):  # type: ignore[union-attr]
                    raise messages.storage_freed(self._name)
        written: list[Tensor] = []
        if operator.plain_reads is not None and operator.settings in self._in_force:
            args = operator.args.copy()
            for (position, layout), read in zip(operator.plain_reads, reads):
                args[position] = read.tensor if read.layout is layout else layout.beside(read.tensor)  # type: ignore[arg-type]
            result = operator.call(*args, **operator.kwargs)
        else:
            result = self._run_generally(operator, value, written)
        if value.siblings is None and type(result) is Tensor and not written:
            value.tensor, value.layout = result, operator.results[0].layout
            self._finish(value)
            return
        made = {value.slot: value}
        made.update({other.slot: other for reference in value.siblings or () if (other := reference()) is not None})
        for slot, layout, position in operator.results:
            if (other := made.get(slot)) is not None and other.tensor is None and other.operator is operator:
                returned = (
                    written[-1 - position] if position < 0 else result if type(result) is Tensor else result[position]
                )
                other.tensor, other.layout = returned, layout
                self._finish(other)

    def _finish(self, value: Value) -> None:
        if self._borrowed is None:
            value.operator = None
            del value.reads
        else:
            self._borrowed.append(value)

    def _run_generally(self, operator: Operator, value: Value, written: list[Tensor]) -> Any:
        tensors: list[Any] = [read.tensor for read in value.reads]
        for target in operator.writes:
            if type(target) is Read and not self._is_last_use(old := value.reads[target.position], value.reads):
                private = memory.with_own_storage(tensors[target.position])
                tensors = [private if read is old else tensor for read, tensor in zip(value.reads, tensors)]
        build = functools.partial(_argument, value.reads, tensors, {})
        written += map(build, operator.writes)
        args, kwargs = [*map(build, operator.args)], {name: build(item) for name, item in operator.kwargs.items()}
        settings, wanted = operator.settings
        if operator.settings not in self._in_force and settings.read() == wanted:
            self._in_force.add(operator.settings)
        if operator.draws_on is None and operator.settings in self._in_force:
            return operator.call(*args, **kwargs)
        return Rewind({}, True).run(functools.partial(_run_as_in_forward, operator, value.state, args, kwargs))

    def _is_last_use(self, old: Value, reads: list[Value]) -> bool:
        is_own = old.version is None and old.changed is None and not old.is_saved
        return is_own and self._borrowed is None and old.readers == reads.count(old)


def _argument(reads: list[Value], tensors: list[Tensor], blanks: dict[Blank, Tensor], item: Any) -> Any:
    if type(item) is Read:
        tensor = tensors[item.position]
        return tensor if reads[item.position].layout is item.layout else item.layout.beside(tensor)
    if type(item) is Blank:
        return blanks[item] if item in blanks else blanks.setdefault(item, item.make())
    return [_argument(reads, tensors, blanks, part) for part in item] if type(item) is list else item


def _run_as_in_forward(operator: Operator, state: Any, args: list, kwargs: dict, rewind: Rewind) -> Any:
    settings, wanted = operator.settings
    if (present := settings.read()) != wanted:
        rewind.on_close(settings.write, present)
        settings.write(wanted)
    if operator.draws_on is not None:
        source = generators.default_source(operator.draws_on)
        rewind.on_close(source.write, source.read())
        source.write(state)
    return operator.call(*args, **kwargs)


def _missing(value: Value) -> list[Value]:
    """It and the dropped values that it depends on, last to first."""
    found = {value: None}
    pending = [value]
    while pending:
        for read in pending.pop().reads:
            if read.tensor is None and read.operator is not None and read not in found:
                found[read] = None
                pending.append(read)
    return sorted(found, key=_order, reverse=True)


def packed(tensor: Tensor, layout: Layout) -> Value:
    """A value of zeros and ones wherever `tensor`, which fills its storage, has zeros and other numbers."""
    value, bits = Value(), masks.pack(memory.whole_storage(tensor.detach()))
    value.stored = masks.Packed(bits, layout.dtype)
    return value
