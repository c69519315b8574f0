"""One call of a head: the operands that stand in for its logits, and the proof that they are still the same."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.chunked.report import open_reports
from ckptwrap.errors import CheckpointError

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Held:
    """A tensor, with enough about its present values to notice a change."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        self.name, self.tensor = name, tensor.detach()
        self.version, self.checksum = _compat.version(tensor), self._checksum()

    def _checksum(self) -> Tensor:
        # Fused optimizers, FSDP and writes through `.data` change values without bumping the version.
        rows = self.tensor if self.tensor.dim() > 1 else self.tensor[:, None]
        bits = rows.view(_INTEGERS[self.tensor.element_size()])
        return torch.stack([bits.sum(-1, dtype=bits.dtype), bits[..., 0]])

    def get(self) -> Tensor:
        if self.tensor.untyped_storage().nbytes() == 0:
            cause = "freed, as FSDP does when it reshards"
        elif _compat.version(self.tensor) != self.version or not torch.equal(self._checksum(), self.checksum):
            cause = "changed in place, as an optimizer step does"
        else:
            return self.tensor
        raise CheckpointError(
            f"the logits of a chunked head are computed when first read, but the head's {self.name} has since been "
            f"{cause}. Read them earlier, run this forward under disable_checkpointing(), or fit with exact=True."
        )


class Projection:
    """`linear(hidden, weight, bias)` in `dtype`, not yet computed."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, chunk: int) -> None:
        self._hidden, self._weight = _Held("input", hidden), _Held("weight", weight)
        self._bias = None if bias is None else _Held("bias", bias)
        self.needs_grad = tuple(t is not None and t.requires_grad for t in (hidden, weight, bias))
        self.dtype, self.device, self.chunk_tokens = dtype, weight.device, chunk
        self.reports = open_reports()
        self.key = object()  # lets the graph recognise this call without keeping its operands alive

    def operands(self) -> tuple[Tensor, Tensor, Tensor | None]:
        bias = None if self._bias is None else self._bias.get().to(self.dtype)
        return self._hidden.get().to(self.dtype), self._weight.get().to(self.dtype), bias

    def logits(self) -> Tensor:
        return F.linear(*self.operands()).contiguous()
