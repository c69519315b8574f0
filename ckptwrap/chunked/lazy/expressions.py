"""The nodes of an expression that can be computed a few rows at a time. A node never changes once it is made.

A chunk of a tensor has the tensor's rank. Its rows lie along the first of the token dimensions, and the others have
size 1. So an operator's `dim` and its broadcasting mean on a chunk what they mean on the whole.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptwrap.chunked.lazy.held import Constants, Held
from ckptwrap.chunked.lazy.layout import RowLayout, RowMap, Rows, Window, as_array, as_index, as_rows


class RowNode:
    """A table of `rows` by `width` values, of which any rows can be computed."""

    def __init__(self, rows: int, width: int, dtype: torch.dtype, inputs: Sequence["RowNode"]) -> None:
        self.rows, self.width, self.dtype, self.inputs = rows, width, dtype, inputs
        self.row_bytes = width * dtype.itemsize
        self.depth: int = 1 + max((node.depth for node in inputs), default=0)
        self._totals = tuple(dict.fromkeys(total for node in inputs for total in node.totals()))

    @property
    def is_uniform(self) -> bool:
        """Whether the node has a single value, which stands for every element of its memory."""
        return self.rows == self.width == 1

    def totals(self) -> tuple["Total", ...]:
        """The totals that must be summed before any of this node's rows can be computed."""
        return self._totals

    def row_maps(self) -> list[RowMap]:
        """The maps from this node's rows to the rows of each operand."""
        return []

    @property
    def is_regular(self) -> bool:
        """Whether any two ranges of the same number of rows take the same work."""
        return all(row_map.step is not None for row_map in self.row_maps())

    def work(self, rows: Rows) -> tuple:
        """A key that is equal for rows that take the same time and memory. Rows that are no range need a copy."""
        return len(rows), *(isinstance(row_map(rows), range) for row_map in self.row_maps())

    def needs(self, rows: Rows) -> list[tuple["RowNode", Rows]]:
        raise NotImplementedError

    def compute(self, rows: Rows, needed: list[Any], constants: Constants) -> Any:
        """Compute `rows` from the values that `needs` named, without changing those values."""
        raise NotImplementedError


class _Chunked:
    """An argument of which each chunk has its own part. `tokens` are the call's dimensions, in row order."""

    def __init__(self, shape: Sequence[int], steps: dict[int, int], tokens: Sequence[int]) -> None:
        self._lead = min(tokens) if tokens and shape else None
        self._shape = [1 if dim in tokens else size for dim, size in enumerate(shape)]
        self._steps = [0 if dim in tokens else steps.get(dim, 0) for dim in range(len(shape))]

    def _chunk(self, source: Tensor, count: int, row_stride: int, feature_stride: int, offset: int) -> Tensor:
        shape, strides = self._shape.copy(), [step * feature_stride for step in self._steps]
        if self._lead is not None:
            shape[self._lead], strides[self._lead] = count, row_stride
        spanned = 1
        for dim in reversed(range(len(shape))):
            if shape[dim] == 1:  # any stride is right here, but an unusual stride gets oneDNN's slowest kernel
                strides[dim] = spanned
            spanned = shape[dim] * strides[dim]
        return source.as_strided(shape, strides, source.storage_offset() + offset)


class FromNode(_Chunked):
    """An argument that is a window on a node. `shape` and `window` have the call's rank, unless the shape is empty."""

    def __init__(self, node: RowNode, shape: Sequence[int], window: Window, tokens: Sequence[int], sizes: list) -> None:
        super().__init__(shape, window.features, tokens)
        self.node, self._first_feature = node, window.first_feature
        self.row_map = RowMap(sizes, [window.tokens.get(dim, 0) for dim in tokens], window.first_row)
        self.shows_whole_rows = [*window.features.values()] == [1] and math.prod(self._shape) == node.width

    def take(self, count: int, values: Tensor) -> Tensor:
        row_stride, stride = values.stride()
        return self._chunk(values, count, row_stride * (values.shape[0] > 1), stride, self._first_feature * stride)


class FromTensor(_Chunked):
    """An argument that is a real tensor, with a part for each row or broadcast over them."""

    def __init__(self, held: Held, rank: int, tokens: Sequence[int], sizes: list[int]) -> None:
        tensor, added = held.tensor, rank - held.tensor.dim()
        strides = {dim + added: tensor.stride(dim) for dim in range(tensor.dim()) if tensor.shape[dim] > 1}
        super().__init__([1] * added + [*tensor.shape], strides, tokens)
        self.held, steps = held, [strides.get(dim, 0) for dim in tokens]
        self._unit = math.gcd(*steps) or 1
        self.row_map = RowMap(sizes, [step // self._unit for step in steps])

    def take(self, rows: Rows, constants: Constants) -> Tensor:
        tensor, unit, step = constants.get(self.held), self._unit, self.row_map.step
        if step == 0:
            return self._chunk(tensor, len(rows), 0, 1, 0)
        if isinstance(places := self.row_map(rows), range):
            return self._chunk(tensor, len(rows), unit, 1, places.start * unit)
        assert self._lead is not None
        every = self._chunk(tensor, int(places.max()) + 1, unit, 1, 0)
        return every[(*[slice(None)] * self._lead, as_index(places, tensor.device))]


class Shared:
    """An argument that every chunk takes whole, such as a weight. It is cast to `dtype` once in each pass."""

    def __init__(self, held: Held, dtype: torch.dtype | None = None) -> None:
        self.held, self.dtype = held, dtype

    def take(self, _rows: Rows, constants: Constants) -> Tensor:
        return constants.get(self.held, self.dtype)


Argument = FromNode | FromTensor | Shared


def _flattening(layout: RowLayout, rank: int) -> Callable[[Tensor], Tensor]:
    dims, width = [*sorted(layout.tokens), *layout.features], layout.width
    if dims == sorted(dims):
        return lambda chunk: chunk.reshape(-1, width)
    order = [*(dim for dim in range(rank) if dim not in dims), *dims]
    return lambda chunk: chunk.permute(order).reshape(-1, width)


class RowCall(RowNode):
    """A node that applies a function to chunks. Given a `layout`, each result is flattened to rows by that layout."""

    def __init__(
        self, function: Callable, arguments: list[Argument], rows: int, like: Tensor, layout: RowLayout | None
    ) -> None:
        self.function, self.arguments = function, arguments
        self.lazy_arguments = [argument for argument in arguments if isinstance(argument, FromNode)]
        super().__init__(rows, max(like.numel() // rows, 1), like.dtype, [each.node for each in self.lazy_arguments])
        self._flatten = layout and _flattening(layout, like.dim())

    def row_maps(self) -> list[RowMap]:
        return [argument.row_map for argument in self.arguments if not isinstance(argument, Shared)]

    def needs(self, rows: Rows) -> list[tuple[RowNode, Rows]]:
        return [(argument.node, argument.row_map(rows)) for argument in self.lazy_arguments]

    def compute(self, rows: Rows, needed: list[Any], constants: Constants) -> Any:
        values, count = iter(needed), len(rows)
        chunks = [
            argument.take(count, next(values)) if isinstance(argument, FromNode) else argument.take(rows, constants)
            for argument in self.arguments
        ]
        result = self.function(*chunks)
        return self._flatten(result) if self._flatten else result


class Output(RowNode):
    """One result of a call that has several. `row_map` leads from this result's rows to the call's."""

    def __init__(self, call: RowCall, index: int, like: Tensor, layout: RowLayout, row_map: RowMap) -> None:
        super().__init__(layout.rows, layout.width, like.dtype, [call])
        self._index, self._row_map, self._flatten = index, row_map, _flattening(layout, like.dim())

    def row_maps(self) -> list[RowMap]:
        return [self._row_map]

    def needs(self, rows: Rows) -> list[tuple[RowNode, Rows]]:
        return [(self.inputs[0], self._row_map(rows))]

    def compute(self, rows: Rows, needed: list[Any], constants: Constants) -> Any:
        return self._flatten(needed[0][self._index])


class Moved(RowNode):
    """Rows of other nodes, rearranged. Row `r` is row `numbers[r]` of input `sources[r]`, or zeros where that is -1."""

    is_regular = False

    def __init__(
        self,
        inputs: list[RowNode],
        sources: np.ndarray,
        numbers: np.ndarray,
        width: int,
        dtype: torch.dtype,
        device: Any,
    ) -> None:
        super().__init__(len(sources), width, dtype, inputs)
        self.sources, self.numbers, self._device = sources, numbers, device

    def _parts(self, rows: Rows) -> list[tuple[int, np.ndarray]]:
        sources = self.sources[as_array(rows)]
        return [(source, np.flatnonzero(sources == source)) for source in np.unique(sources) if source >= 0]

    def needs(self, rows: Rows) -> list[tuple[RowNode, Rows]]:
        numbers = self.numbers[as_array(rows)]
        return [(self.inputs[source], as_rows(numbers[places])) for source, places in self._parts(rows)]

    def compute(self, rows: Rows, needed: list[Any], constants: Constants) -> Any:
        shape, parts = (len(rows), self.width), self._parts(rows)
        if len(parts) == 1 and needed[0].shape == shape:
            return needed[0].to(self.dtype)
        result = torch.zeros(shape, dtype=self.dtype, device=self._device)
        for (_, places), values in zip(parts, needed):
            result[as_index(as_rows(places), result.device)] = values.to(self.dtype)
        return result


class Total(RowNode):
    """A sum over all the rows of `terms`, such as a weight's gradient. `add` adds one chunk to the sum so far."""

    def __init__(self, terms: RowCall, add: Callable[..., object], like: Tensor) -> None:
        super().__init__(1, like.numel(), like.dtype, [])
        self.terms: RowCall | None = terms  # None once the total has been summed
        self.add, self.shape = add, like.shape
        self.value: Tensor | None = None

    def totals(self) -> tuple["Total", ...]:
        return (self,)

    def needs(self, rows: Rows) -> list[tuple[RowNode, Rows]]:
        return []

    def compute(self, rows: Rows, needed: list[Any], constants: Constants) -> Any:
        assert self.value is not None
        return self.value.view(1, -1).expand(len(rows), -1)
