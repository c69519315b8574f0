"""A checkpointed call that keeps chosen results and recomputes the rest operator by operator.

Running the Python forward again and skipping kept operators would pay for a dispatch mode twice, and would still run
every operator that only feeds a kept one. Here the mode is on in forward alone. Backward computes each saved tensor
when it is first asked for, from the nearest kept results, and no Python of the module's runs again.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ckptwrap import _compat, contexts, offload
from ckptwrap.engine import memory, messages
from ckptwrap.engine.recorder import Cell, Recorder
from ckptwrap.engine.region import Options
from ckptwrap.engine.values import Recomputation, Value


class Saved:
    """What autograd holds in place of a tensor: a value and a layout, or else the tensor."""

    __slots__ = ("__weakref__", "base", "layout", "stale", "tape", "tensor", "value", "version")

    def __init__(self, tape: "Tape", tensor: Tensor) -> None:
        self.tape, self.stale = tape, False
        self.base: Any  # held only until `save` has looked at it, and weakly from then on
        self.version, self.base = _compat.version_and_base(tensor)
        self.tensor: Tensor | None = None
        self.value: Value | None = None
        self.layout: Any = None


@_compat.untraced
def _open(saved: Saved) -> Tensor:
    return saved.tape.open(saved)


class _Lender(threading.local):
    """Under a retained graph, only the call that backward is in now keeps what it has recomputed."""

    tape: "weakref.ref[Tape] | None" = None


_lender = _Lender()


class Tape:
    saved_type = Saved

    def __init__(self, recorder: Recorder, options: Options, on_release: Callable[[], None] | None = None) -> None:
        self._recorder: Any = recorder
        self._name, self._options, self._on_release = recorder.name, options, on_release
        self._arguments: set[int] = set()
        self._borrowed: list[Value] = []
        self._for_good = Recomputation(self._name, None)
        self._saves = 0

    def run(self, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        recorder, state = self._recorder, contexts.state
        self._arguments = {id(tensor.untyped_storage()) for tensor in memory.dense_arguments(args, kwargs)}
        recorder.frame = _compat.current_frame()
        state.checkpointing = state.recording = True
        finished = False
        try:
            with saved_tensors_hooks(self.save, _open), recorder:
                result = function(*args, **kwargs)
            self._finish()
            finished = True
            return result
        finally:
            state.checkpointing = state.recording = False
            recorder.cells.clear()
            recorder.overwritten.clear()
            recorder.frame = self._recorder = None
            if not (finished and self._saves):
                self._release()

    @_compat.untraced
    def save(self, tensor: Tensor) -> Saved:
        self._saves += 1
        saved = self.saved_type(self, tensor)
        base, saved.base = saved.base, None
        if type(base) is nn.Parameter or (type(base) is not Tensor and isinstance(base, nn.Parameter)):
            saved.tensor = tensor  # no operator's result, so holding it closes no cycle
            return saved
        if memory.is_dense(tensor):
            cell = self._recorder.cell_for(tensor)
            if not cell.external or id(tensor.untyped_storage()) in self._arguments:
                saved.value, saved.layout = cell.value, memory.layout_of(tensor)
                saved.base = weakref.ref(base)
                cell.value.uses += 1
                cell.saves.append(saved)
                return saved
        if type(tensor) is not Tensor:  # a subclass lives in its dispatch
            saved.tensor = tensor.detach()
            return saved
        with _compat.no_dispatch_modes():
            saved.tensor = tensor.detach()
        return saved

    def _finish(self) -> None:
        recorder = self._recorder
        for cell in recorder.cells.values():
            if cell.checksum is not None and (storage := cell.storage()) is not None:
                recorder.audit(cell, cell.holder if cell.holder is not None else memory.bytes_of(storage))
        for saved, base in recorder.overwritten:
            saved.stale = _compat.version(base) != saved.version
        held = [
            self._held(cell)
            for cell in recorder.cells.values()
            if cell.value.uses and (cell.holder is not None or cell.value.packed is not None)
        ]
        recorder.cells.clear()
        cell = saved = None  # from here on, only what backward can need is alive
        movable = []
        for reference, tensor, may_change, is_resident in held:
            if (value := reference()) is None:
                continue
            if tensor is None:
                tensor = value.packed
            elif may_change:
                assert value.storage is not None
                value.storage = memory.copy_of(value.storage)
                tensor = memory.bytes_of(value.storage)
            elif self._options.tier is None:
                _watch(value, tensor, not is_resident)
            else:
                value.changed = memory.version_probe(tensor)
            if not is_resident:
                movable.append((value, tensor))
        if self._options.tier is not None:
            _offload(movable[::-1], self._options.tier)

    def _held(self, cell: Cell) -> tuple[weakref.ref[Value], Any, bool, bool]:
        """The value, a tensor on its storage, whether that may change before backward, and whether it is resident."""
        reference, tensor = weakref.ref(cell.value), cell.holder
        if tensor is None or not cell.external:
            return reference, tensor, False, False
        if id(tensor.untyped_storage()) in self._arguments and not memory.is_weight(tensor):
            return reference, tensor, self._options.copy_inputs, False
        is_small = cell.value.nbytes <= memory.SMALL_BYTES and not tensor.requires_grad and not memory.is_weight(tensor)
        return reference, tensor, is_small or cell.was_written, True

    def open(self, saved: Saved) -> Tensor:
        if saved.stale or (saved.tensor is not None and _compat.version(saved.tensor) != saved.version):
            raise messages.saved_tensor_changed(self._name)
        if self._on_release is not None:
            self._release()
        if (value := saved.value) is None:
            assert saved.tensor is not None
            return saved.tensor
        if self._recorder is not None:  # forward is running a backward of its own
            with _compat.no_dispatch_modes():
                return self._borrow(value, saved.layout)
        if _compat.backward_id() == -1:
            return self._borrow(value, saved.layout)
        if retained := _compat.backward_retains_graph():
            self._start_lending()
        if (alias := value.alias) is not None and value.changed is None and alias[1] == saved.layout:
            return alias[0]
        storage = (Recomputation(self._name, self._borrowed) if retained else self._for_good).bring_back(value)
        return value.view(storage, saved.layout)

    def _borrow(self, value: Value, layout: memory.Layout) -> Tensor:
        storage = Recomputation(self._name, self._borrowed).bring_back(value)
        self._give_back()
        return memory.view_of(storage, layout)

    def _start_lending(self) -> None:
        earlier = None if _lender.tape is None else _lender.tape()
        if earlier is not self or not self._borrowed:
            if earlier is not None:
                earlier._give_back()
            _lender.tape = weakref.ref(self)
            _compat.after_backward(functools.partial(_give_back, _lender.tape))

    def _give_back(self) -> None:
        while self._borrowed:
            value = self._borrowed.pop()
            value.storage = value.alias = None

    def _release(self) -> None:
        if self._on_release is not None:
            callback, self._on_release = self._on_release, None
            callback()


def _watch(value: Value, tensor: Tensor, is_own: bool) -> None:
    """For a value that stays in memory, where holding a tensor on it costs nothing."""
    is_data = is_own and not tensor.requires_grad
    value.changed = memory.resident_probe(tensor := tensor.detach(), is_data)
    if tensor.untyped_storage() is value.storage:
        value.alias = tensor, memory.layout_of(tensor)


def _give_back(reference: "weakref.ref[Tape]") -> None:
    if (tape := reference()) is not None:
        tape._give_back()


def _offload(held: list[tuple[Value, Tensor]], tier: str) -> None:
    # A view, so that it has the tensor's version, by which the store tells whether it has these bytes already.
    whole = [(value, memory.whole_storage(tensor.detach())) for value, tensor in held]
    moving = [(value, tensor) for value, tensor in whole if offload.would_move(tensor, tier)]
    for (value, _), ticket in zip(moving, offload.put([tensor for _, tensor in moving], tier)):
        value.ticket, value.storage, value.packed = ticket, None, None
