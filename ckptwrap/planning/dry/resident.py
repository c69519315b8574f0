"""What stays on a device between steps: weights, gradients and the optimizer's state, whole or in shards."""

import gc
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.snapshot.memory import local_bytes

_LEAST_8BIT_ELEMENTS, _ELEMENTS_PER_SCALE = 4096, 256  # as in bitsandbytes
_GATHERED_BLOCKS = 2  # the one that runs, and the next one's all-gather or the last one's reduce-scatter


def _adamw_8bit(weight: Tensor) -> int:
    count = weight.numel()
    return 2 * (4 * count if count < _LEAST_8BIT_ELEMENTS else count + 4 * -(-count // _ELEMENTS_PER_SCALE))


def _adafactor(weight: Tensor) -> int:
    if weight.dim() < 2:
        return weight.nbytes
    return math.prod(weight.shape[:-2]) * sum(weight.shape[-2:]) * weight.itemsize


# The bytes of state for one weight.
OPTIMIZERS: dict[str, Callable[[Tensor], int]] = {
    "adamw": lambda weight: 2 * weight.nbytes,
    "adamw8bit": _adamw_8bit,
    "sgd": lambda _: 0,
    "adafactor": _adafactor,
}


class ResidentBytes(NamedTuple):
    """Bytes on one device."""

    weights: int
    gradients: int
    optimizer: int


class ResidentMemory:
    """A model's share of `alive`, which has the bytes of each storage that building it has left, by address."""

    def __init__(self, model: nn.Module, blocks: Iterable[nn.Module], alive: dict[int, int], optimizer: str) -> None:
        weights = [*model.parameters()]
        self._whole = _held(weights, OPTIMIZERS[optimizer])
        self._buffer_bytes = sum(map(local_bytes, model.buffers()))
        by_block = [{id(weight): weight for weight in block.parameters()} for block in blocks]
        inside = {key for own in by_block for key in own}
        self._root = _held([weight for weight in weights if id(weight) not in inside])
        self._block = ResidentBytes(*map(max, zip(ResidentBytes(0, 0, 0), *(_held(own.values()) for own in by_block))))
        own = {*map(_compat.storage_address, (part for t in (*weights, *model.buffers()) for part in _parts(t)))}
        others = {key: nbytes for key, nbytes in alive.items() if key not in own}
        parameters = (item for item in gc.get_objects() if issubclass(type(item), nn.Parameter))
        dense = (part for weight in parameters if not nn.parameter.is_lazy(weight) for part in _parts(weight))
        self.outside_bytes = sum(others.pop(_compat.storage_address(part), 0) for part in dense)  # as of a teacher
        self.batch_bytes = sum(others.values())
        self.trained_bytes = self._whole.gradients

    def on_each(self, shards: int) -> ResidentBytes:
        """With FSDP around each block and around the model, whose own weights stay gathered for the whole step."""
        weights, gradients, optimizer = (-(-nbytes // shards) for nbytes in self._whole)
        if shards > 1:
            weights += self._root.weights + _GATHERED_BLOCKS * self._block.weights
            gradients += self._root.gradients + _GATHERED_BLOCKS * self._block.gradients
        return ResidentBytes(weights + self._buffer_bytes + self.outside_bytes, gradients, optimizer)

    def between_steps_bytes(self, shards: int) -> int:
        """Beyond `on_each`: FSDP's second copy of what lies outside the blocks, while it gathers or reduces that."""
        return 0 if shards == 1 else max(self._root.weights, 2 * self._root.gradients)


def _held(weights: Collection[Tensor], state_bytes: Callable[[Tensor], int] = OPTIMIZERS["sgd"]) -> ResidentBytes:
    trained = [weight for weight in weights if weight.requires_grad]
    parts = {(_compat.storage_address(t), t.storage_offset()): t.nbytes for weight in weights for t in _parts(weight)}
    return ResidentBytes(sum(parts.values()), sum(weight.nbytes for weight in trained), sum(map(state_bytes, trained)))


def _parts(value: Any) -> Iterator[Tensor]:
    """A weight's tensors, with the scales that a quantised one carries."""
    if isinstance(value, Tensor):
        yield from (part for part in _compat.inner_tensors(value) if part.layout is torch.strided)
    for name in ("SCB", "quant_state", "absmax", "state2"):
        if (inner := vars(value).get(name)) is not None:
            yield from _parts(inner)
