"""The tensors that a call can see on entry, and how each kind comes back for the replay.

| Kind   | What                                   | In the replay                              |
|--------|----------------------------------------|--------------------------------------------|
| Input  | arguments, and anything with a history | as handed back by the boundary             |
| Shared | weights, large buffers that never move | the tensor itself, if it has not changed   |
| Copied | small buffers, and ones forward writes | a fresh copy of its value on entry         |
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.engine import memory
from ckptwrap.engine.blueprint import Build, Node
from ckptwrap.engine.habits import Habits


class Slot(Node):
    __slots__ = ("attributes", "is_parameter", "key", "name", "requires_grad")

    def __init__(self, tensor: Tensor, name: str, key: Hashable) -> None:
        self.name, self.key = name, key
        self.requires_grad = tensor.requires_grad
        cls = type(tensor)
        self.is_parameter = cls is nn.Parameter or (cls is not Tensor and isinstance(tensor, nn.Parameter))
        self.attributes = tensor.__dict__.copy() if cls is nn.Parameter or cls is Tensor else None

    @property
    def role(self) -> str:
        return "input" if isinstance(self, Input) else "parameter" if self.is_parameter else "buffer"

    def changed(self) -> bool:
        """Whether the value on entry is lost."""
        return False

    def _dress(self, detached: Tensor) -> Tensor:
        if self.is_parameter:
            detached = nn.Parameter(detached, self.requires_grad)
        elif self.requires_grad:
            detached.requires_grad_()
        if self.attributes:
            detached.__dict__.update(self.attributes)
        return detached


class Input(Slot):
    __slots__ = ("identity", "overwritten", "probe", "recomputed")

    def __init__(self, tensor: Tensor, name: str, overwritten: bool) -> None:
        super().__init__(tensor, name, name)
        self.identity, self.recomputed = id(tensor), False
        self.overwritten = overwritten  # then the boundary holds a copy
        self.probe: Callable[[], bool] | None = None

    def changed(self) -> bool:
        return self.probe is not None and self.probe()

    def recompute(self) -> None:
        """It will come fresh from another call's replay, so what happens to the original does not matter."""
        self.recomputed, self.probe = True, None

    def make(self, build: Build) -> Tensor:
        if self.recomputed:
            return build.inputs[self]
        tensor = self._dress(build.inputs[self].detach())
        return memory.exact_clone(tensor) if self.overwritten else tensor


class Shared(Slot):
    __slots__ = ("checksum", "tensor", "version")

    def __init__(self, tensor: Tensor, name: str, key: Hashable, *, is_weight: bool, audit: bool) -> None:
        super().__init__(tensor, name, key)
        # Forward may give a buffer a history that leads back here, and no collector sees through a graph.
        self.tensor = tensor if is_weight else tensor.detach()
        self.version = _compat.version(tensor)
        self.checksum = memory.checksum(tensor) if audit else None

    def changed(self) -> bool:
        if _compat.version(self.tensor) != self.version:
            return True
        return self.checksum is not None and self.checksum != memory.checksum(self.tensor)

    def make(self, build: Build) -> Tensor:
        if self.is_parameter and self.tensor.requires_grad == self.requires_grad:
            return self.tensor
        return self._dress(self.tensor.detach())


class Copied(Slot):
    __slots__ = ("copy", "layout", "original", "version")

    def __init__(self, tensor: Tensor, name: str, key: Hashable, copies: dict[int, Any]) -> None:
        super().__init__(tensor, name, key)
        self.original = tensor.detach()
        self.version = _compat.version(tensor)
        self.layout = memory.layout_of(tensor) if memory.is_dense(tensor) else None
        self.copy: Any
        if self.layout is None:
            self.copy = self.original.clone()
        else:  # by storage, so that buffers which overlap still do in the replay
            storage = tensor.untyped_storage()
            if id(storage) not in copies:
                copies[id(storage)] = memory.copy_of(storage)
            self.copy = copies[id(storage)]

    def make(self, build: Build) -> Tensor:
        if self.layout is None:
            return self._dress(self.copy.clone())
        if id(self.copy) not in build.storages:
            build.storages[id(self.copy)] = memory.copy_of(self.copy)
        storage = build.storages[id(self.copy)]
        if _compat.version(self.original) == self.version:
            build.originals[id(storage)] = self.original
        return self._dress(memory.view_of(storage, self.layout))


class OnTrial(Slot):
    """A large buffer in a first call: copied in case forward writes it, and shared from then on if it does not."""

    __slots__ = ("copied", "shared")

    def __init__(self, shared: Shared, copied: Copied) -> None:
        self.name, self.key, self.is_parameter = shared.name, shared.key, False
        self.shared: Any = shared
        self.copied: Any = copied

    def changed(self) -> bool:
        return self.shared is not None and self.shared.changed()

    def make(self, build: Build) -> Tensor:
        return (self.shared or self.copied).make(build)


class Slots:
    """Sorts the tensors of one call into slots."""

    def __init__(self, habits: Habits, mode: Hashable, copy_inputs: bool = False, resident: bool = False) -> None:
        self._habits, self._mode, self._copy_inputs = habits, mode, copy_inputs
        self.resident = resident  # whether the inputs stay where they are until backward
        self._originals: list[tuple[Input, Tensor, int, int | None]] = []  # with version and checksum, during forward
        self.first_call = mode not in habits.audited
        self._copies: dict[int, Any] = {}
        self._audited_weights: list[tuple[Shared, int]] = []  # with their addresses
        self.all: list[Slot] = []
        self.inputs: dict[Input, Tensor] = {}  # until the boundary takes them
        self.devices: dict[torch.device, None] = {}
        self.unrepeatable = False  # a lazy module draws its weights, or an iterator will be used up

    def add(self, tensor: Tensor, name: str, is_argument: bool) -> Any:
        if type(tensor) is not Tensor and nn.parameter.is_lazy(tensor):
            self.unrepeatable = True
            return tensor
        self.devices[tensor.device] = None
        if type(tensor) is not Tensor and isinstance(tensor, nn.Parameter):
            return self.add_parameter(tensor, name)
        if not is_argument and memory.is_weight(tensor):
            return self.add_parameter(tensor, name)
        is_input = is_argument or tensor.grad_fn is not None
        slot = self._input(tensor, name) if is_input else self._buffer(tensor, name)
        self.all.append(slot)
        return slot

    def watch(self, weight: Tensor, name: str) -> None:
        """Check for changes a weight that FSDP, not the replay, puts in place."""
        self.devices[weight.device] = None
        self.all.append(Shared(weight, name, name, is_weight=True, audit=False))

    def add_parameter(self, weight: Tensor, name: str) -> Any:
        self.devices[weight.device] = None
        key = name, weight.shape
        slot: Slot
        if self._habits.writes and key in self._habits.writes:
            slot = Copied(weight, name, key, self._copies)
        else:
            slot = Shared(weight, name, key, is_weight=True, audit=self.first_call)
            if slot.checksum is not None:
                self._audited_weights.append((slot, weight.data_ptr()))
        self.all.append(slot)
        return slot

    def _input(self, tensor: Tensor, name: str) -> Slot:
        slot, detached = Input(tensor, name, self._copy_inputs or name in self._habits.writes), tensor.detach()
        if slot.overwritten:
            self.inputs[slot] = memory.exact_clone(detached)
        else:
            self.inputs[slot] = detached
            slot.probe = (
                memory.resident_probe(detached, not slot.requires_grad)
                if self.resident
                else memory.version_probe(tensor)
            )
        if self.first_call or self._copy_inputs or self._habits.writes:
            checksum = memory.checksum(detached) if self.first_call else None
            self._originals.append((slot, detached, _compat.version(detached), checksum))
        return slot

    def _settle_inputs(self) -> bool:
        originals, self._originals = self._originals, []
        intact = True
        for slot, tensor, version, checksum in originals:
            hidden = checksum is not None and checksum != memory.checksum(tensor)
            if not slot.overwritten:
                if hidden:
                    self._habits.writes.add(slot.key)
                    intact = False
            elif hidden or version != _compat.version(tensor) or slot.key in self._habits.writes:
                # In the replay each input has its own copy, so a write would not show through another.
                others = [other for _, other, _, _ in originals if other is not tensor]
                others += [other.original for other in self.all if isinstance(other, Copied)]
                others += [other.tensor for other in self.all if isinstance(other, Shared)]
                intact = intact and not memory.shares_storage(tensor, others)
        return intact

    def _buffer(self, tensor: Tensor, name: str) -> Slot:
        key, size = (name, tensor.dim()), memory.size_of(tensor)
        if size <= memory.SMALL_BYTES or key in self._habits.writes:
            return Copied(tensor, name, key, self._copies)
        audit = self.first_call or (tensor.is_cpu and size <= memory.ALWAYS_AUDITED_BYTES)
        shared = Shared(tensor, name, key, is_weight=False, audit=audit)
        return OnTrial(shared, Copied(tensor, name, key, self._copies)) if self.first_call else shared

    def has_displaced_weights(self, saved: Tensor) -> bool:
        """In a first call: whether forward has, for now, put other values in a weight through `.data`."""
        base = _compat.base(saved)
        return any(
            slot.tensor.data_ptr() != address or (slot.tensor is base and slot.changed())
            for slot, address in self._audited_weights
        )

    def settle(self) -> bool:
        """After forward: learn what it wrote. False if it overwrote something that was not copied."""
        self._copies.clear()
        intact = not self._originals or self._settle_inputs()
        for slot in self.all:
            changed = slot.changed()
            if not changed and type(slot) is Shared:
                continue
            if changed:
                self._habits.writes.add(slot.key)
            if isinstance(slot, OnTrial):
                slot.shared, slot.copied = (None, slot.copied) if changed else (slot.shared, None)
                slot = slot.copied
            elif changed:
                intact = False
            if isinstance(slot, Copied):
                slot.version = _compat.version(slot.original)
        for weight, _ in self._audited_weights:
            weight.checksum = None  # FSDP frees and refills their storage before backward
        self._habits.audited.add(self._mode)
        return intact

    def first_changed(self) -> Slot | None:
        for slot in self.all:
            if slot.changed():
                return slot
        return None
