"""A first call's checks of what it saves, for writes that torch does not count."""

import weakref
from typing import Any

from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import messages
from ckptwrap.snapshot import memory
from ckptwrap.snapshot.call import Snapshot


class SaveAudit:
    """Checksums of what a first call saves.

    A forward that writes a tensor after saving it has to be replayed to its end, and this finds out if it does. It
    also finds the tensors without a gradient that are written in full: those that torch's own operators save, in the
    shape of an input. A custom Function or a fused kernel may save blank ones.
    """

    def __init__(self, name: str, snapshot: Snapshot, inputs: list[Tensor]) -> None:
        self._name, self._snapshot = name, snapshot
        self._shapes = {tensor.shape for tensor in inputs if memory.is_dense(tensor) and tensor.dim() > 1}
        self._count, self._written_in_full = 0, set[int]()
        self._rewound = {storage for tensor in snapshot.copied for storage in memory.storages_of(tensor)}
        self._saved: list[tuple[weakref.ref, int, int | None]] = []  # handle, address, checksum

    def note(self, handle: Any, tensor: Tensor) -> None:
        with _compat.no_function_modes():
            if self._snapshot.has_displaced_weights(tensor):  # an early stop would skip the line that puts them back
                self._snapshot.history.writes_after_saving = True
            is_activation = memory.is_dense(tensor) and not memory.is_weight(tensor)
            if is_activation and self._rewound.isdisjoint(memory.storages_of(tensor)):
                self._saved.append((weakref.ref(handle), tensor.data_ptr(), memory.checksum(tensor)))
                if not tensor.requires_grad and tensor.shape in self._shapes and not _compat.is_in_custom_function():
                    self._written_in_full.add(self._count)
        self._count += 1

    def finish(self) -> None:
        self._snapshot.history.written_in_full[self._count] = frozenset(self._written_in_full)
        for reference, address, checksum in self._saved:
            if (handle := reference()) is None or _compat.version(tensor := handle.tensor) != handle.version:
                continue
            if tensor.data_ptr() != address and tensor.grad_fn is not None:
                raise messages.data_assigned(self._name)
            if checksum != memory.checksum(tensor):
                self._snapshot.history.writes_after_saving = True
