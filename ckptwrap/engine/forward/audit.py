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

    A forward that writes a tensor after saving it has to be replayed to its end, and this finds out if it does.
    """

    def __init__(self, name: str, snapshot: Snapshot) -> None:
        self._name, self._snapshot = name, snapshot
        self._rewound = {storage for tensor in snapshot.copied for storage in memory.storages_of(tensor)}
        self._saved: list[tuple[weakref.ref, int, int | None]] = []  # handle, address, checksum

    def note(self, handle: Any, tensor: Tensor) -> None:
        with _compat.no_function_modes():
            if self._snapshot.has_displaced_weights(tensor):  # an early stop would skip the line that puts them back
                self._snapshot.history.writes_after_saving = True
            is_activation = memory.is_dense(tensor) and not memory.is_weight(tensor)
            if is_activation and self._rewound.isdisjoint(memory.storages_of(tensor)):
                self._saved.append((weakref.ref(handle), tensor.data_ptr(), memory.checksum(tensor)))

    def finish(self) -> None:
        for reference, address, checksum in self._saved:
            if (handle := reference()) is None or _compat.version(tensor := handle.tensor) != handle.version:
                continue
            if tensor.data_ptr() != address and tensor.grad_fn is not None:
                raise messages.data_assigned(self._name)
            if checksum != memory.checksum(tensor):
                self._snapshot.history.writes_after_saving = True
