"""Describes the memory of a lazy tensor: which token each row belongs to, and what was done to the rows.

Views need no record. A lazy tensor has true strides, and those say which rows of the memory it shows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptwrap.chunked.projection import Projection

NO_TOKEN = -1  # a row of zeros, which the backward of a slice adds to a gradient


class Elementwise(NamedTuple):
    """An elementwise operation: "mul" or "div" and a number, "cast" and (from, to), or "tanh" and None."""

    name: str
    operand: Any


class Rows(NamedTuple):
    """A tensor seen as whole rows: classes run along `axis`, and `tokens` has the shape of the other dimensions."""

    axis: int
    tokens: Tensor


@dataclass(frozen=True, eq=False)
class Recipe:
    """The contents of a dense block of memory, which `make` computes."""

    projection: Projection
    steps: tuple[Elementwise, ...]  # for logits, those applied; for a gradient, those that backward has yet to pass
    classes: int
    class_stride: int
    tokens: Tensor  # of each row, in memory order; always on the CPU
    make: Callable[[], Tensor]
    loss: Any = None  # for a gradient, the loss that it comes from

    @classmethod
    def laid_out(
        cls,
        like: Tensor,
        rows: Rows,
        compute: Callable[[], Tensor],
        projection: Projection,
        steps: tuple[Elementwise, ...],
        loss: Any = None,
    ) -> "Recipe":
        """The recipe for the result of `compute`, stored with the dense strides of the meta tensor `like`."""

        def make() -> Tensor:
            values = compute()
            if values.stride() == like.stride() and values.storage_offset() == 0:
                return values
            return values.new_empty_strided(like.shape, like.stride()).copy_(values)

        tokens = rows.tokens.new_empty(rows.tokens.numel())
        tokens[_row_numbers(like, rows.axis)] = rows.tokens
        return cls(projection, steps, like.shape[rows.axis], like.stride(rows.axis), tokens, make, loss)

    def rows(self, view: Tensor) -> Rows | None:
        """The rows that a view of this memory shows, or None if it cuts through rows or mixes them."""
        for axis in range(view.dim() if view.numel() else 0):
            if (view.shape[axis], view.stride(axis)) == (self.classes, self.class_stride):
                numbers = _row_numbers(view, axis)
                return None if numbers is None else Rows(axis, self.tokens[numbers])
        return None

    def is_covered_by(self, view: Tensor) -> bool:
        """Whether a view shows each element exactly once."""
        return view.numel() == self.tokens.numel() * self.classes and is_dense(view)


def is_dense(like: Tensor) -> bool:
    return torch.empty_like(like).stride() == like.stride()


def viewed(memory: Tensor, like: Tensor) -> Tensor:
    return memory.as_strided(like.shape, like.stride(), like.storage_offset())


def _row_numbers(view: Tensor, axis: int) -> Tensor | None:
    """Memory is a dense [outer, classes, inner] block, in which row (i, j) has the number `i * inner + j`."""
    classes, inner = view.shape[axis], view.stride(axis)
    starts = torch.full((), int(view.storage_offset()), dtype=torch.long, device="cpu")
    for dim, (size, stride) in enumerate(zip(view.shape, view.stride())):
        if dim != axis:
            starts = starts[..., None] + torch.arange(size, device="cpu") * stride
    within = starts % (classes * inner)
    return None if (within >= inner).any() else starts // (classes * inner) * inner + within
