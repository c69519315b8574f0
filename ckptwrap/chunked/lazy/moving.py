"""Makes the nodes for operators that move whole rows, and for writing to a part of lazy memory.

Each function returns None or False if the layouts do not allow it. Then the real values are needed.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.chunked.lazy import layout, rowwise
from ckptwrap.chunked.lazy.expressions import FromNode, Moved, RowCall, RowNode
from ckptwrap.chunked.lazy.scope import LazyView, Scope, like_of


def moved(
    scope: Scope,
    arrange: Callable[..., Tensor | None],
    pieces: Sequence[tuple[LazyView | Tensor, int | None]],
    like: Tensor,
    feature: int | None,
) -> LazyView | None:
    """A view of the rearranged rows of `pieces`. Each piece comes with its dimension within a row.

    `feature` is the result's dimension within a row.

    `arrange` does to tensors that hold a number for each row what the operator does to the rows. 0 stands for zeros.
    """
    own = layout.layout_of(like, [dim for dim in range(like.dim()) if dim != feature])
    if scope.tokens is not None or own is None or not like.numel():
        return None
    nodes: list[RowNode] = []
    starts, numbers = [1], []
    for piece, within in pieces:
        whole = like_of(piece)
        shape = [1 if dim == within else size for dim, size in enumerate(whole.shape)]
        if rowwise.is_zero(piece) or not whole.numel():
            numbers.append(np.zeros(shape, np.int64))
            continue
        if (flat := flat_rows(scope, piece, within)) is None or flat.memory.node.width != own.width:
            return None
        nodes.append(node := flat.memory.node)
        numbers.append(np.arange(starts[-1], starts[-1] + node.rows).reshape(shape))
        starts.append(starts[-1] + node.rows)
    with _compat.no_dispatch_modes(), _compat.no_function_modes():
        if (arranged := arrange(*map(torch.from_numpy, numbers))) is None:
            return None
        order = [*(dim for dim in range(like.dim()) if dim not in own.tokens), *own.tokens]
        found = arranged.permute(order).reshape(-1).numpy()
    sources = np.searchsorted(starts, found, side="right") - 1
    node = Moved(nodes, sources, found - np.array(starts)[sources], own.width, like.dtype, scope.device)
    return rowwise.as_view(scope, node, own.inner, like)


def flat_rows(scope: Scope, operand: LazyView | Tensor, feature: int | None) -> LazyView | None:
    """The operand's values in memory that has one row after another, in the order of the other dimensions."""
    whole = like_of(operand)
    tokens = [dim for dim in range(whole.dim()) if dim != feature]
    strides, stride = [1] * whole.dim(), 1 if feature is None else whole.shape[feature]
    for dim in reversed(tokens):
        strides[dim], stride = stride, stride * whole.shape[dim]
    return rowwise.call(scope, rowwise.alias, [operand], rowwise.meta(whole.shape, whole.dtype, strides), tokens)


def write(target: LazyView, values: LazyView) -> bool:
    """Put `values` in the memory that `target` shows. `values` must cover its memory, in `target`'s dimension order."""
    memory, new, like = target.memory, values.memory.node, target.like
    if target.covers_memory():
        memory.node, memory.inner = new, values.memory.inner
        return True
    if (given := values.window()) is None or any(size > 1 and not like.stride(d) for d, size in enumerate(like.shape)):
        return False
    old, width, inner = memory.node, memory.node.width, memory.inner
    if old.is_uniform:  # uniform memory takes its row layout from what is written
        width, inner = new.width, min(map(like.stride, given.features), default=1)
        if width != memory.scope.classes or memory.size % (width * inner):
            return False
    window = layout.window(like, width, inner)
    if window is None or window.tokens.keys() != given.tokens.keys() or window.features.keys() != given.features.keys():
        return False
    tokens = sorted(given.tokens, key=given.tokens.__getitem__, reverse=True)
    places = layout.RowMap([like.shape[d] for d in tokens], [window.tokens[d] for d in tokens], window.first_row)
    if window.features != given.features or new.width != width:
        new = _patched(old, new, width, places, like, window)
    if new.rows == memory.size // width and places.step == 1:
        memory.node, memory.inner = new, inner
        return True
    if memory.scope.tokens is not None:
        return False
    rows = np.arange(memory.size // width)
    is_zero = rowwise.is_zero(target)
    sources, numbers = np.full_like(rows, -is_zero), rows * (not old.is_uniform)
    written = places.numbers(range(new.rows))
    sources[written], numbers[written] = 1, np.arange(new.rows)
    memory.node, memory.inner = Moved([old, new], sources, numbers, width, like.dtype, memory.scope.device), inner
    return True


def _patched(
    old: RowNode, new: RowNode, width: int, places: layout.RowMap, like: Tensor, window: layout.Window
) -> RowNode:
    """A node for the rows of `old` that a window shows, with the shown columns replaced by the rows of `new`."""
    features = sorted(window.features, key=window.features.__getitem__, reverse=True)
    sizes, steps = [like.shape[dim] for dim in features], [window.features[dim] for dim in features]

    def patch(rows: Tensor, part: Tensor) -> Tensor:
        rows = rows.clone(memory_format=torch.contiguous_format)
        rows.as_strided([len(rows), *sizes], [width, *steps], window.first_feature).copy_(part.view(-1, *sizes))
        return rows

    whole = layout.Window({}, {}) if old.is_uniform else layout.Window({0: 1}, {1: 1})
    arguments = [
        FromNode(old, [new.rows, width], whole, [0], [new.rows]),
        FromNode(new, [new.rows, math.prod(sizes)], layout.Window({0: 1}, {1: 1}), [0], [new.rows]),
    ]
    if not old.is_uniform:
        arguments[0].row_map = places
    return RowCall(patch, [*arguments], new.rows, rowwise.meta([new.rows, width], like.dtype), None)
