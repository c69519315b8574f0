"""Rules for operators that rearrange a tensor, within its rows or across them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.chunked.lazy import moving, rowwise
from ckptwrap.chunked.lazy.invocation import Invocation
from ckptwrap.chunked.lazy.rowwise import meta, token_dims
from ckptwrap.chunked.lazy.rule_table import by_rows, dims_of, rule_for
from ckptwrap.chunked.lazy.scope import LazyView, like_of

aten = torch.ops.aten


def _feature_of(shape: Sequence[int], tokens: set[int] | None) -> tuple[bool, int | None]:
    """Whether rows can be moved, and the dimension within a row. Moving allows at most one such dimension."""
    features = [dim for dim, size in enumerate(shape) if size > 1 and dim not in (tokens or ())]
    return tokens is not None and len(features) <= 1, next(iter(features), None)


def _along_or_across(
    call: Invocation, dims: Sequence[int], arrange: Callable[..., Any], shared: Sequence[Any] = ()
) -> Any:
    """The result of an operator that rearranges the dimensions `dims`, within rows or across them."""
    if not isinstance(like := call.likes(), Tensor) or any(isinstance(each, LazyView) for each in shared):
        return None
    pieces = [each for each in call.operands() if not any(each is other for other in shared)]
    if any(like_of(piece).dim() != like.dim() for piece in pieces):
        return None
    tokens = token_dims(call.scope, like.shape, pieces)
    if tokens is not None and tokens.isdisjoint(dims):
        return rowwise.call(call.scope, call.function(), call.operands(shared), like, tokens)
    can_move, feature = _feature_of(like.shape, tokens)
    if not can_move or feature in dims:
        return None
    return moving.moved(call.scope, arrange, [(piece, feature) for piece in pieces], like, feature)


@rule_for("cat")
def _cat(call: Invocation) -> Any:
    dim = call.argument("dim") % max(like_of(piece).dim() for piece in call.args[0])
    return _along_or_across(call, [dim], lambda *numbers: torch.cat(numbers, dim))


def _unsqueezed(operand: LazyView | Tensor, dim: int) -> LazyView | Tensor:
    return (
        rowwise.reshaped(operand, lambda t: t.unsqueeze(dim))
        if isinstance(operand, LazyView)
        else operand.unsqueeze(dim)
    )


@rule_for("stack")
def _stack(call: Invocation) -> Any:
    dim = call.argument("dim")
    return _cat(
        Invocation(call.scope, aten.cat.default, ([_unsqueezed(piece, dim) for piece in call.args[0]], dim), {})
    )


@rule_for("flip roll")
def _reorder(call: Invocation) -> Any:
    if not call.argument("dims"):
        return None
    return _along_or_across(call, dims_of(call, like_of(call.args[0]).dim()), call.function())


@rule_for("constant_pad_nd")
def _pad(call: Invocation) -> Any:
    rank, pad = like_of(call.args[0]).dim(), call.args[1]
    dims = [rank - 1 - place // 2 for place, amount in enumerate(pad) if amount]
    function = call.function()
    return _along_or_across(call, dims, lambda numbers: None if call.argument("value") else function(numbers))


@rule_for("slice_backward select_backward")
def _embed(call: Invocation) -> Any:
    source, shape, dim, *where = call.args
    dim %= len(shape)
    if call.name == "select_backward":
        source, where = _unsqueezed(source, dim), [index := where[0] % shape[dim], index + 1, 1]

    def embed(part: Tensor) -> Tensor:
        return aten.slice_backward(part, [*part.shape[:dim], shape[dim], *part.shape[dim + 1 :]], dim, *where)

    like, tokens = meta(shape, source.like.dtype), token_dims(call.scope, shape, [source])
    if source.like.shape == like.shape:
        return rowwise.call(call.scope, rowwise.alias, [source], like, tokens)
    if tokens is not None and dim not in tokens:
        return rowwise.call(call.scope, embed, [source], like, tokens)
    can_move, feature = _feature_of(shape, tokens)
    return moving.moved(call.scope, embed, [(source, feature)], like, feature) if can_move else None


@rule_for("index_select")
def _select(call: Invocation) -> Any:
    source, dim, index = call.args
    dims = dims_of(call, like_of(source).dim())
    return _along_or_across(call, dims, lambda numbers: numbers.index_select(dim, index.cpu()), [index])


@rule_for("index_fill")
def _fill_columns(call: Invocation) -> Any:
    shape = like_of(call.args[0]).shape
    return by_rows(call, shape, dims_of(call, len(shape)), [call.args[2]])


@rule_for("index_add")
def _add_selected(call: Invocation) -> Any:
    """The rule for `index_add`, as the backward of `index_select` calls it."""
    _, dim, index, _ = call.args

    def arrange(zeros: Tensor, numbers: Tensor) -> Tensor | None:
        is_plain = rowwise.is_zero(call.args[0]) and call.argument("alpha") == 1 and len(index.unique()) == len(index)
        return zeros.index_copy(dim, index.cpu().long(), numbers) if is_plain else None

    return _along_or_across(call, dims_of(call, like_of(call.args[0]).dim()), arrange, [index])


@rule_for("index index_put _index_put_impl")
def _index(call: Invocation) -> Any:
    """The rule for indexing with tensors, either over tokens alone or along the last dimension alone."""
    scope, source, indices = call.scope, call.args[0], call.args[1]
    given = [index for index in indices if index is not None]
    if call.name != "index" and len(indices) == 1 and like_of(call.args[2]).numel() == 1:
        mask, like = indices[0], rowwise.dense_like(like_of(source))
        if (like_of(mask).dtype, like_of(mask).shape) == (torch.bool, like.shape) and not call.argument("accumulate"):
            operands = [mask, call.args[2], source]
            return rowwise.call(scope, torch.where, operands, like, token_dims(scope, like.shape, operands))
    if not isinstance(source, LazyView) or any(isinstance(index, LazyView) for index in given):
        return None
    shape, last = source.like.shape, source.like.dim() - 1
    reach = sum(index.dim() if index is not None and index.dtype == torch.bool else 1 for index in indices)
    if len(indices) == len(shape) and len(given) == 1 and indices[-1] is not None and given[0].dim() == 1:
        return by_rows(call, shape, [last], given)
    if reach > last or token_dims(scope, shape, [source], [last]) is None or scope.tokens is not None:
        return None
    with _compat.no_dispatch_modes():
        where = [None if index is None else index.cpu() for index in indices]
        chosen = aten.index(torch.zeros(1, dtype=torch.bool, device="cpu").expand(*shape[:-1], 1), where).shape[:-1]
    if call.name == "index":
        like = meta([*chosen, shape[-1]], source.like.dtype)
        return moving.moved(scope, lambda numbers: aten.index(numbers, where), [(source, last)], like, like.dim() - 1)
    values = call.args[2]
    if like_of(values).numel() == 1 and not call.argument("accumulate"):
        mask = torch.zeros(*shape[:-1], 1, dtype=torch.bool, device=scope.device)
        mask = aten.index_put(mask, indices, mask.new_ones(()))
        like, tokens = rowwise.dense_like(source.like), range(last)
        return rowwise.call(scope, torch.where, [mask, values, source], like, tokens)
    if like_of(values).shape != (*chosen, shape[-1]) or (call.argument("accumulate") and not rowwise.is_zero(source)):
        return None

    def arrange(old: Tensor, new: Tensor) -> Tensor | None:
        is_unique = aten.index_put(torch.zeros_like(old), where, torch.ones_like(new), True).max() <= 1
        return aten.index_put(old, where, new) if is_unique else None

    return moving.moved(scope, arrange, [(source, last), (values, len(chosen))], rowwise.dense_like(source.like), last)
