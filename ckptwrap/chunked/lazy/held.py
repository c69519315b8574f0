"""A real tensor that lazy values will be computed from, and the proof that it is still the same."""

import math

import torch
from torch import Tensor

from ckptwrap import _compat, contexts
from ckptwrap.errors import CheckpointError
from ckptwrap.snapshot import memory

_LONGEST_ROW = 256  # that a long column is folded into, whose sums would otherwise be twice its size
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Held:
    """A tensor, with enough about its present values to notice a change. `owner` names those lazy values."""

    def __init__(self, tensor: Tensor, owner: str) -> None:
        with _compat.sharing_versions():
            self.tensor = tensor.detach()
        self.is_trained = self.is_copy = False  # the first is for a weight
        self._owner, self._version = owner, _compat.version(tensor)
        self._checksum: Tensor | None = None

    def seal(self) -> None:
        """Fused optimizers, FSDP and writes through `.data` change values without bumping the version."""
        if not self.is_copy:
            self._checksum = self._sums()

    def _sums(self) -> Tensor:
        rows = self.tensor if self.tensor.dim() > 1 else self.tensor.reshape(-1, 1)
        if rows.shape[-1] == 1 and rows.numel() > _LONGEST_ROW**2 and rows.is_contiguous():  # as 4-bit weights are
            rows = rows.view(-1, math.gcd(rows.numel(), _LONGEST_ROW))
        bits = rows.view(_INTEGERS[rows.element_size()])
        return torch.stack([bits.sum(-1, dtype=bits.dtype), bits[..., 0]])

    def copy(self) -> None:
        """From now on, what happens to the original does not matter. If that has already changed, nothing is done."""
        if not self.is_copy and self._change() is None:
            self.tensor, self.is_copy, self._checksum = memory.exact_clone(self.tensor), True, None
            self._version = _compat.version(self.tensor)

    def _change(self) -> str | None:
        if self.tensor.untyped_storage().nbytes() == 0:
            return "freed, as FSDP does when it reshards"
        # Backward is spared the wait for the device. Without this library, it too would use the weights as they are.
        known = self._checksum if _compat.backward_id() == -1 and contexts.state.dry_run is None else None
        if _compat.version(self.tensor) != self._version or (known is not None and not self._sums().equal(known)):
            return "changed in place, as an optimizer step does"
        return None

    def get(self) -> Tensor:
        if (cause := self._change()) is None:
            return self.tensor
        raise CheckpointError(
            f"{self._owner} are computed when they are needed, but a tensor of shape {list(self.tensor.shape)} that "
            f"they come from has since been {cause}. Read them earlier, run this forward under "
            "disable_checkpointing(), or fit with exact=True."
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
