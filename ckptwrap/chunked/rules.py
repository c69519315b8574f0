"""Says whether an operator acts on each token alone, from its dimensions and never from its values.

An operator without a rule here does not. Lazy arguments come as views, and results go back as views.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.chunked import moving, rowwise
from ckptwrap.chunked.invocation import Invocation
from ckptwrap.chunked.rowwise import meta, token_dims
from ckptwrap.chunked.scope import LazyView, values_of

aten = torch.ops.aten

Rule = Callable[[Invocation], Any]

_rules: dict[str, Rule] = {}
# Other packages' linear maps of their first argument, by a weight that is packed in the rest.
_PACKED_PRODUCTS = frozenset({"bitsandbytes::gemm_4bit"})


def _rule_for(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _rules.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def apply(call: Invocation) -> Any:
    """The operator's results, or None if it needs real values. An operator that works in place returns its target."""
    facts = call.facts
    if not facts.is_builtin:
        return _packed_product(call) if facts.operator.name() in _PACKED_PRODUCTS else None
    if facts.writes not in ([], ["self"]):
        return None
    rule = _rules.get(call.name)
    if torch.Tag.pointwise in facts.operator.tags and not facts.is_random:
        rule = _pointwise
    if rule is None or (facts.writes and not isinstance(call.args[0], LazyView)):
        return None
    result = rule(call)
    if facts.writes and result is not None:
        return call.args[0] if moving.write(call.args[0], result) else None
    return result


def _like(operand: LazyView | Tensor) -> Tensor:
    return operand.like if isinstance(operand, LazyView) else operand


def _by_rows(call: Invocation, shape: Sequence[int], along: Sequence[int], shared: Sequence[Any] = ()) -> Any:
    if (likes := call.likes()) is None or any(isinstance(each, LazyView) for each in shared):
        return None
    tokens = token_dims(call.scope, shape, call.operands(), along)
    results = rowwise.calls(call.scope, call.function(), call.operands(shared), likes, shape, tokens, along)
    return results and (results[0] if isinstance(likes, Tensor) else tuple(results))


# Those that torch does not tag as pointwise.
@_rule_for("""
    _to_copy clone copy fill zero masked_fill where floor_divide rsub native_dropout_backward
    gelu gelu_backward silu_backward mish mish_backward softplus softplus_backward elu elu_backward celu
    leaky_relu leaky_relu_backward hardtanh hardtanh_backward hardswish hardswish_backward hardsigmoid
    hardsigmoid_backward threshold threshold_backward tanh_backward sigmoid_backward logit_backward
""")
def _pointwise(call: Invocation) -> Any:
    scope, options = call.scope, call.kwargs
    if options.get("device") not in (None, scope.device) or options.get("pin_memory"):
        return None
    if not isinstance(like := call.likes(), Tensor) or like.is_complex():
        return None
    tokens = token_dims(scope, like.shape, operands := call.operands())
    is_partial = bool(call.facts.writes) and not call.args[0].covers_memory()
    if call.name in ("copy", "fill", "zero") and call.facts.writes:  # the old values need not be computed
        operands[0] = rowwise.filled(scope, 0, like)
    if not is_partial and all(o.memory.node.is_uniform if isinstance(o, LazyView) else not o.dim() for o in operands):
        return rowwise.uniform(scope, call.function(), operands, like)
    return rowwise.call(scope, call.function(), operands, like, tokens)


@_rule_for("zeros_like ones_like full_like new_zeros new_ones new_full new_empty_strided")
def _constant(call: Invocation) -> Any:
    if call.kwargs.get("device") not in (None, call.scope.device) or not isinstance(like := call.likes(), Tensor):
        return None
    value = call.argument("fill_value") if "full" in call.name else int("ones" in call.name)
    return rowwise.filled(call.scope, value, like) if like.numel() else None


@_rule_for("native_dropout")
def _dropout(call: Invocation) -> Any:
    """A GPU's fused kernel. Its mask depends on the layout alone, so it is drawn whole, as it would have been."""
    source, probability, is_training = call.args
    like = rowwise.dense_like(source.like)
    if (tokens := token_dims(call.scope, like.shape, [source])) is None or is_training is False or probability == 1:
        return None
    if rowwise.call(call.scope, rowwise.alias, [source], like, tokens) is None:  # before anything is drawn
        return None
    blank = torch.empty_strided(source.like.shape, source.like.stride(), dtype=like.dtype, device=call.scope.device)
    mask = aten.native_dropout(blank, probability, is_training)[1]
    scale = 1 / (1 - probability)
    return rowwise.call(call.scope, lambda x, kept: x * kept * scale, [source, mask], like, tokens), mask


def _dims_of(call: Invocation, rank: int) -> list[int]:
    dims = call.argument("dim" if "dim" in call.facts.positions else "dims")
    dims = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({dim % rank for dim in dims}) if rank else []


@_rule_for("""
    _softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data glu glu_backward
    cumsum cumprod logcumsumexp sort topk kthvalue argmax argmin prod var std var_mean std_mean aminmax count_nonzero
    gather scatter scatter_add
""")
def _along_dims(call: Invocation) -> Any:
    shape = _like(call.args[0]).shape
    along = _dims_of(call, len(shape))
    for operand in map(_like, call.operands()):  # `gather` and `scatter` do not broadcast
        if operand.dim() != len(shape) or any(
            operand.shape[d] != shape[d] for d in range(len(shape)) if d not in along
        ):
            return None
    return _by_rows(call, shape, along) if len(along) < len(shape) or "dim" in call.facts.positions else None


@_rule_for("sum mean nansum amax amin max min any all logsumexp linalg_vector_norm")
def _reduction(call: Invocation) -> Any:
    """Over tokens too, each of these is a sum of its chunks' results, or the same reduction of its rows' results."""
    if (
        len(call.operands()) > 1
        or not isinstance(source := call.args[0], LazyView)
        or (window := source.window()) is None
    ):
        return None
    scope, shape, likes = call.scope, source.like.shape, call.likes()
    along = _dims_of(call, len(shape))
    if window.tokens.keys().isdisjoint(along):
        return _by_rows(call, shape, along)
    if scope.tokens is not None or not isinstance(likes, Tensor) or call.argument("ord") == 0:
        return None
    if call.name in ("sum", "mean") and window.tokens.keys() <= set(along):
        share = 1 if call.name == "sum" else 1 / math.prod(shape[dim] for dim in along)

        def add(total: Tensor, chunk: Tensor) -> None:
            total.add_(chunk.sum(along, dtype=total.dtype).view(total.shape), alpha=share)

        return rowwise.total(scope, add, [source], shape, window.tokens, meta(likes.shape, likes.dtype))
    if not window.features or not window.features.keys() <= set(along):
        return None
    reduce = getattr(torch, f"a{call.name}" if call.name in ("max", "min") else call.name, None)
    reduce = reduce or functools.partial(torch.linalg.vector_norm, ord=call.argument("ord"))
    options = {"dtype": call.kwargs["dtype"]} if call.kwargs.get("dtype") else {}
    like = meta([1 if dim in window.features else size for dim, size in enumerate(shape)], likes.dtype)
    within = functools.partial(reduce, dim=[*window.features], keepdim=True, **options)
    if (rows := rowwise.call(scope, within, [source], like, set(range(len(shape))) - window.features.keys())) is None:
        return None
    result = call.function()(values_of([rows])[0])
    return rowwise.lifted(scope, result, range(result.dim()))  # so that its gradient is lazy


@_rule_for("native_layer_norm _fused_rms_norm")
def _norm(call: Invocation) -> Any:
    shape = _like(call.args[0]).shape
    along = range(len(shape) - len(call.argument("normalized_shape")), len(shape))
    weights = [each for each in call.args[2:] if isinstance(each, Tensor | LazyView)]
    if (likes := call.likes()) is not None and call.scope.device.type == "cpu" and call.name == "native_layer_norm":
        dtype = _like([*weights, call.args[0]][0]).dtype  # there, statistics are as precise as the weights
        call.known_likes = likes[0], *(meta(like.shape, dtype) for like in likes[1:])
    return _by_rows(call, shape, along, weights)


@_rule_for("native_layer_norm_backward _fused_rms_norm_backward")
def _norm_backward(call: Invocation) -> Any:
    scope, shape, mask = call.scope, _like(call.args[1]).shape, call.args[-1]
    along = range(len(shape) - len(normalized := call.argument("normalized_shape")), len(shape))
    weights = [each for name in ("weight", "bias") if (each := call.argument(name)) is not None]
    if any(isinstance(each, LazyView) for each in weights):
        return None
    tokens, results = token_dims(scope, shape, call.operands(), along), list[Any]()
    for index, is_wanted in enumerate(mask):
        only = call.with_arguments(output_mask=[place == index for place in range(len(mask))]).function()

        def part(*chunks: Tensor, only: Callable = only, index: int = index) -> Tensor:
            return only(*(chunk.contiguous() for chunk in chunks))[index]

        def add(total: Tensor, *chunks: Tensor, part: Callable = part) -> None:
            total.add_(part(*chunks))

        if not is_wanted:
            results.append(None)
        elif index == 0:
            results.append(
                rowwise.call(scope, part, call.operands(weights), meta(shape, _like(call.args[1]).dtype), tokens)
            )
        else:
            results.append(
                rowwise.total(scope, add, call.operands(weights), shape, tokens, meta(normalized, weights[0].dtype))
            )
    return tuple(results) if [result is not None for result in results] == [*mask] else None


@_rule_for("mm addmm mv")
def _product(call: Invocation) -> Any:
    left, right = call.args[1:3] if call.name == "addmm" else call.args[:2]
    if not isinstance(like := call.likes(), Tensor):
        return None
    if call.name == "mv":
        return _by_rows(call, _like(left).shape, [1], [right])
    result = _by_rows(call, like.shape, [1], [right]) or _by_rows(call, like.shape, [0], [left])
    if result is not None or call.name == "addmm":
        return result
    transposed = rowwise.reshaped(left, Tensor.t) if isinstance(left, LazyView) else left.t()
    return rowwise.outer_product(call.scope, transposed, right, like)


def _packed_product(call: Invocation) -> Any:
    source, *weights = call.operands()
    return _by_rows(call, _like(source).shape, [_like(source).dim() - 1], weights)


@_rule_for("bmm")
def _batched_product(call: Invocation) -> Any:
    if not isinstance(like := call.likes(), Tensor):
        return None
    if like.shape[0] > 1:
        return _by_rows(call, like.shape, [1, 2])
    pair = [rowwise.reshaped(each, lambda t: t[0]) if isinstance(each, LazyView) else each[0] for each in call.args]
    result = apply(Invocation(call.scope, aten.mm.default, pair, {}))
    return result and rowwise.reshaped(result, lambda t: t[None])


def _feature_of(call: Invocation, shape: Sequence[int], tokens: set[int] | None) -> tuple[bool, int | None]:
    """Whether rows can be moved, which takes at most one dimension within a row, and that dimension."""
    features = [dim for dim, size in enumerate(shape) if size > 1 and dim not in (tokens or ())]
    return tokens is not None and len(features) <= 1, next(iter(features), None)


def _along_or_across(
    call: Invocation, dims: Sequence[int], arrange: Callable[..., Any], shared: Sequence[Any] = ()
) -> Any:
    """For an operator that rearranges these dimensions, within rows or across them."""
    if not isinstance(like := call.likes(), Tensor) or any(isinstance(each, LazyView) for each in shared):
        return None
    pieces = [each for each in call.operands() if not any(each is other for other in shared)]
    if any(_like(piece).dim() != like.dim() for piece in pieces):
        return None
    tokens = token_dims(call.scope, like.shape, pieces)
    if tokens is not None and tokens.isdisjoint(dims):
        return rowwise.call(call.scope, call.function(), call.operands(shared), like, tokens)
    can_move, feature = _feature_of(call, like.shape, tokens)
    if not can_move or feature in dims:
        return None
    return moving.moved(call.scope, arrange, [(piece, feature) for piece in pieces], like, feature)


@_rule_for("cat")
def _cat(call: Invocation) -> Any:
    dim = call.argument("dim") % max(_like(piece).dim() for piece in call.args[0])
    return _along_or_across(call, [dim], lambda *numbers: torch.cat(numbers, dim))


def _unsqueezed(operand: LazyView | Tensor, dim: int) -> LazyView | Tensor:
    return (
        rowwise.reshaped(operand, lambda t: t.unsqueeze(dim))
        if isinstance(operand, LazyView)
        else operand.unsqueeze(dim)
    )


@_rule_for("stack")
def _stack(call: Invocation) -> Any:
    dim = call.argument("dim")
    return _cat(
        Invocation(call.scope, aten.cat.default, ([_unsqueezed(piece, dim) for piece in call.args[0]], dim), {})
    )


@_rule_for("flip roll")
def _reorder(call: Invocation) -> Any:
    if not call.argument("dims"):
        return None
    return _along_or_across(call, _dims_of(call, _like(call.args[0]).dim()), call.function())


@_rule_for("constant_pad_nd")
def _pad(call: Invocation) -> Any:
    rank, pad = _like(call.args[0]).dim(), call.args[1]
    dims = [rank - 1 - place // 2 for place, amount in enumerate(pad) if amount]
    function = call.function()
    return _along_or_across(call, dims, lambda numbers: None if call.argument("value") else function(numbers))


@_rule_for("slice_backward select_backward")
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
    can_move, feature = _feature_of(call, shape, tokens)
    return moving.moved(call.scope, embed, [(source, feature)], like, feature) if can_move else None


@_rule_for("index_select")
def _select(call: Invocation) -> Any:
    source, dim, index = call.args
    dims = _dims_of(call, _like(source).dim())
    return _along_or_across(call, dims, lambda numbers: numbers.index_select(dim, index.cpu()), [index])


@_rule_for("index_fill")
def _fill_columns(call: Invocation) -> Any:
    shape = _like(call.args[0]).shape
    return _by_rows(call, shape, _dims_of(call, len(shape)), [call.args[2]])


@_rule_for("index_add")
def _add_selected(call: Invocation) -> Any:
    """The backward of `index_select`."""
    _, dim, index, _ = call.args

    def arrange(zeros: Tensor, numbers: Tensor) -> Tensor | None:
        is_plain = rowwise.is_zero(call.args[0]) and call.argument("alpha") == 1 and len(index.unique()) == len(index)
        return zeros.index_copy(dim, index.cpu().long(), numbers) if is_plain else None

    return _along_or_across(call, _dims_of(call, _like(call.args[0]).dim()), arrange, [index])


@_rule_for("index index_put _index_put_impl")
def _index(call: Invocation) -> Any:
    """With tensors as indices, either of tokens alone or of the last dimension alone."""
    scope, source, indices = call.scope, call.args[0], call.args[1]
    given = [index for index in indices if index is not None]
    if not isinstance(source, LazyView) or any(isinstance(index, LazyView) for index in given):
        return None
    shape, last = source.like.shape, source.like.dim() - 1
    reach = sum(index.dim() if index is not None and index.dtype == torch.bool else 1 for index in indices)
    if len(indices) == len(shape) and len(given) == 1 and indices[-1] is not None and given[0].dim() == 1:
        return _by_rows(call, shape, [last], given)
    if reach > last or token_dims(scope, shape, [source], [last]) is None or scope.tokens is not None:
        return None
    with _compat.no_dispatch_modes():
        where = [None if index is None else index.cpu() for index in indices]
        chosen = aten.index(torch.zeros(1, dtype=torch.bool, device="cpu").expand(*shape[:-1], 1), where).shape[:-1]
    if call.name == "index":
        like = meta([*chosen, shape[-1]], source.like.dtype)
        return moving.moved(scope, lambda numbers: aten.index(numbers, where), [(source, last)], like, like.dim() - 1)
    values = call.args[2]
    if _like(values).numel() == 1 and not call.argument("accumulate"):
        mask = torch.zeros(*shape[:-1], 1, dtype=torch.bool, device=scope.device)
        mask = aten.index_put(mask, indices, mask.new_ones(()))
        like, tokens = rowwise.dense_like(source.like), range(last)
        return rowwise.call(scope, torch.where, [mask, values, source], like, tokens)
    if _like(values).shape != (*chosen, shape[-1]) or (call.argument("accumulate") and not rowwise.is_zero(source)):
        return None

    def arrange(old: Tensor, new: Tensor) -> Tensor | None:
        is_unique = aten.index_put(torch.zeros_like(old), where, torch.ones_like(new), True).max() <= 1
        return aten.index_put(old, where, new) if is_unique else None

    return moving.moved(scope, arrange, [(source, last), (values, len(chosen))], rowwise.dense_like(source.like), last)
