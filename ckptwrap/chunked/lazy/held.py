"""Holds the real tensors that lazy values will be computed from, and notices if they change."""

import torch
from torch import Tensor

from ckptwrap import _compat, devices
from ckptwrap.engine.check.waiting import refuse_if
from ckptwrap.errors import CheckpointError
from ckptwrap.snapshot import memory

_CHANGED = "changed in place, as by an optimizer's step or through NumPy or `.data`"


class Held:
    """A tensor, with enough about its values to notice a change. `owner` names the lazy values in messages."""

    def __init__(self, tensor: Tensor, owner: str) -> None:
        with _compat.sharing_versions():
            self.tensor = tensor.detach()
        self.is_trained = self.is_copy = False  # `is_trained` is set for a weight that has a gradient
        self.is_constant = not tensor.requires_grad  # unlike a weight or an activation
        self._owner, self._version = owner, _compat.version(tensor)
        self._checksum: Tensor | None = None

    def seal(self) -> None:
        """Take a checksum, since fused optimizers, FSDP, NumPy and `.data` change values without a new version.

        What backward or a replay holds is used before the user's loop goes on, and needs no seal.
        """
        if not self.is_copy and self._checksum is None and _compat.backward_id() == -1:
            self._checksum = memory.checksum_on_device(self.tensor)

    def copy(self) -> None:
        """Hold a copy from now on, so that the original may change. If it has changed already, do nothing."""
        if not self.is_copy and self._known_change() is None and not self._differs():
            self.tensor, self.is_copy, self._checksum = memory.exact_clone(self.tensor), True, None
            self._version = _compat.version(self.tensor)

    def get(self) -> Tensor:
        if (cause := self._known_change()) is not None:
            raise self._error(cause)
        if (differs := self._differs()) is not None:
            refuse_if(differs, self._error(_CHANGED))
        return self.tensor

    def _known_change(self) -> str | None:
        if self.tensor.untyped_storage().nbytes() == 0:
            return "freed, as FSDP does when it reshards"
        return _CHANGED if _compat.version(self.tensor) != self._version else None

    def _differs(self) -> Tensor | None:
        """A flag on the tensor's device that says whether its values have changed since `seal`, or None if unsealed."""
        if self._checksum is None:
            return None
        differs = (memory.checksum_on_device(self.tensor) != self._checksum).any()  # a dry run times this too
        return differs if devices.of(self.tensor.device).has_values else None

    def _error(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self._owner} are computed when they are needed, but a tensor of shape {list(self.tensor.shape)} that "
            f"they come from has since been {cause}. Read them earlier or pass a copy of that tensor, run this "
            "forward under disable_checkpointing(), or fit with exact=True."
        )


class Constants:
    """The held tensors of one pass over the rows, each checked and cast once."""

    def __init__(self) -> None:
        self._checked: dict[Held, Tensor] = {}
        self._casts: dict[tuple, Tensor] = {}

    def get(self, held: Held, dtype: torch.dtype | None = None) -> Tensor:
        if (tensor := self._checked.get(held)) is None:
            tensor = self._checked[held] = held.get()
        if dtype is None or dtype == tensor.dtype:
            return tensor
        key = _compat.storage_address(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), dtype
        if key not in self._casts:
            self._casts[key] = tensor.to(dtype)
        return self._casts[key]

    def storages(self) -> set[int]:
        return set(map(_compat.storage_address, self._checked.values()))
