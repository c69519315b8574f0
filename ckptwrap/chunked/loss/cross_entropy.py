"""Cross-entropy with class indices on lazy logits. Ignored tokens cost nothing."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.chunked.lazy import evaluation, moving, rowwise
from ckptwrap.chunked.lazy.expressions import Moved
from ckptwrap.chunked.lazy.held import Constants
from ckptwrap.chunked.lazy.linear import Projection
from ckptwrap.chunked.lazy.scope import LazyView, values_of
from ckptwrap.chunked.lazy.tensor import Lazy, wrap
from ckptwrap.chunked.loss import fusing, kernel


class LossKeywords(NamedTuple):
    """The keyword arguments of `cross_entropy`."""

    weight: Tensor | None = None
    size_average: bool | None = None
    ignore_index: int = -100
    reduce: bool | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0


def cross_entropy(logits: Lazy, target: Tensor, options: LossKeywords) -> Tensor | None:
    """The cross-entropy of lazy logits, or None if the arguments are wrong or of a kind that is not covered."""
    axis = min(1, logits.dim() - 1)
    if not (logits.is_deferring() and covers(logits, target, options)):
        return None
    if (rows := moving.flat_rows(logits.source.memory.scope, logits.source, axis)) is None:
        return None
    return _CrossEntropy.apply(logits, Loss(rows, axis, target, options, result_dtype(logits)), torch.is_grad_enabled())


def result_dtype(tensor: Tensor) -> torch.dtype:
    widened = torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64
    return torch.float32 if widened else tensor.dtype


def covers(logits: Tensor, target: Tensor, options: LossKeywords) -> bool:
    weight, shape = options.weight, [*logits.shape]
    classes = shape.pop(min(1, len(shape) - 1)) if shape else None
    return (
        classes is not None
        and logits.is_floating_point()
        and type(target) is Tensor
        and (target.dtype, [*target.shape], target.device) == (torch.long, shape, logits.device)
        and options.size_average is None
        and options.reduce is None
        and options.reduction in ("mean", "sum", "none")
        and 0 <= options.label_smoothing <= 1
        and not _compat.in_transform()
        and (
            weight is None
            or (
                (weight.shape, weight.device) == ((classes,), logits.device)
                and result_dtype(weight) == result_dtype(logits)
                and not weight.requires_grad
            )
        )
    )


def check_labels(labels: Tensor, classes: int, ignore_index: int) -> None:
    if len(wrong := labels[(labels < 0) | (labels >= classes)]):
        raise IndexError(
            f"Target {int(wrong[0])} is out of bounds. Labels must be in [0, {classes}), or equal to ignore_index "
            f"({ignore_index})."
        )


class Loss:
    """One cross-entropy: its value, the logits' gradient and, if it is fused with a head, the head's gradients."""

    def __init__(self, rows: LazyView, axis: int, target: Tensor, options: LossKeywords, dtype: torch.dtype) -> None:
        self.scope: Any = rows.memory.scope
        self.like, self.options, self.dtype, self._classes = rows.like, options, dtype, rows.like.shape[axis]
        self.target = target.clone(memory_format=torch.contiguous_format)
        self._kept = (self.target.view(-1) != options.ignore_index).nonzero()[:, 0]
        self._labels = self.target.view(-1)[self._kept]
        check_labels(self._labels, self._classes, options.ignore_index)
        self._places = np.array(self._kept.tolist(), dtype=np.int64)
        self._logits = self._moved(rows.memory.node, np.zeros_like(self._places), self._places)
        origin = fusing.origin_of(self._logits.memory.node)
        function = getattr(origin.node, "function", None)
        is_fused = isinstance(function, Projection) and len(origin.places) == len(self._places)
        self.origin = (
            origin if is_fused and origin.node.width == origin.node.arguments[1].held.tensor.shape[0] else None
        )
        wide = torch.float64 if torch.float64 in (dtype, origin.node.dtype) else torch.float32
        weights = None if options.weight is None else options.weight.to(wide, copy=True)
        self.criterion = kernel.Criterion(weights, options.label_smoothing, wide)
        self._divisor: Tensor | int = 1
        if options.reduction == "mean" and len(self._labels):
            self._divisor = len(self._labels) if weights is None else weights[self._labels].sum()
        self.sums: kernel.Sums | None = None

    def _moved(self, node: Any, sources: np.ndarray, numbers: np.ndarray) -> LazyView:
        moved = Moved([node], sources, numbers, self._classes, self.like.dtype, self.scope.device)
        return rowwise.as_view(self.scope, moved, 1, rowwise.meta([len(sources), self._classes], self.like.dtype))

    def value(self, needs_grad: bool) -> Tensor:
        # Unreduced, each token has its own upstream gradient, so the weight's cannot be summed yet.
        reduction, is_alone = (
            self.options.reduction,
            self.scope.note_result(needs_grad, is_fused=self.origin is not None),
        )
        if self.origin is not None:
            losses, self.sums = self._run_fused(self._ones() if is_alone and reduction != "none" else None)
            self.scope.fused.add(self)
        elif len(self._labels):
            like = rowwise.meta([len(self._labels), 1], self.criterion.dtype)
            losses = values_of([self._by_rows(_Losses(self.criterion), [], like)])[0][:, 0]
        else:
            losses = self._ones()
        if reduction == "none":
            losses = losses.new_zeros(self.target.numel()).index_copy_(0, self._kept, losses)
            return losses.view(self.target.shape).to(self.dtype, copy=True)
        if reduction == "mean" and not len(losses):
            return losses.mean().to(self.dtype)  # NaN, with zero gradients, as in torch
        return (losses.sum() / self._divisor).to(self.dtype)

    def _by_rows(self, function: Any, others: list[Tensor], like: Tensor) -> Any:
        operands: list[Any] = [self._logits, *(column[:, None] for column in (self._labels, *others))]
        return rowwise.call(self.scope, function, operands, like, [0])

    def gradient(self, upstream: Tensor) -> LazyView:
        if not len(self._labels):
            return rowwise.filled(self.scope, 0, self.like)
        kept = self._by_rows(LossGradient(self, upstream), [self._factors(upstream)], self._logits.like)
        sources, numbers = np.full(self.target.numel(), -1), np.zeros(self.target.numel(), np.int64)
        sources[self._places], numbers[self._places] = 0, np.arange(len(self._places))
        return LazyView(self._moved(kept.memory.node, sources, numbers).memory, self.like)

    def head_gradients(self, upstream: Tensor) -> list[Tensor | None]:
        # The sums are given away, to be scaled and accumulated without a copy. A second backward runs the loop again.
        sums, self.sums = self.sums, None
        if self.options.reduction == "none":
            sums, upstream = self._run_fused(self._factors(upstream))[1], upstream.new_ones(())
        sums = sums or self._run_fused(self._ones())[1]
        assert sums is not None
        factor = upstream.to(self.criterion.dtype) / self._divisor
        return [None if g is None else g.mul_(scale * factor) for g, scale in zip(sums.gradients, sums.scales)]

    def _ones(self) -> Tensor:
        return torch.ones_like(self._labels, dtype=self.criterion.dtype)

    def _factors(self, upstream: Tensor) -> Tensor:
        return upstream.expand(self.target.shape).reshape(-1)[self._kept].to(self.criterion.dtype) / self._divisor

    def _run_fused(self, factors: Tensor | None) -> tuple[Tensor, kernel.Sums | None]:
        assert self.origin is not None
        node, device, constants = self.origin.node, self.scope.device, Constants()
        projection, size = node.function, self.scope.chunk_size(len(self._labels), 4 * self._classes)
        with self.scope.watched(), evaluation.computing(device):
            weight, *rest = (each.take(range(0), constants) for each in node.arguments[1:])
            bias = next(iter(rest), None)
            head = kernel.Head(_input_of(projection, constants), weight, bias, projection.needs_grad, size)
            tokens = torch.as_tensor(self.origin.rows, device=device)
            return kernel.run(head, self.origin.steps, self.criterion, tokens, self._labels, factors)


def _input_of(projection: Projection, constants: Constants) -> Tensor:
    source = projection.source
    node: Any = source.memory.node
    if getattr(node, "function", None) is rowwise.alias and not node.inputs:  # a real tensor, which needs no copy
        tensor = constants.get(node.arguments[0].held)
        if source.like.shape == tensor.shape and source.like.stride() == tensor.stride():
            return tensor.to(projection.dtype)
    return values_of([rowwise.covering(source)])[0].to(projection.dtype)  # type: ignore[list-item]


class _Losses:
    """The function of the node for each row's loss."""

    def __init__(self, criterion: kernel.Criterion) -> None:
        self._criterion = criterion

    def __call__(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self._criterion.apply_(logits.to(self._criterion.dtype, copy=True), labels[:, 0], None)


class LossGradient:
    """The function of the node for the gradient of a `loss`, to which backward has brought `upstream`."""

    def __init__(self, loss: Loss, upstream: Tensor) -> None:
        self.loss, self.upstream = loss, upstream

    def __call__(self, logits: Tensor, labels: Tensor, factors: Tensor) -> Tensor:
        gradient = logits.to(self.loss.criterion.dtype, copy=True)
        self.loss.criterion.apply_(gradient, labels[:, 0], factors[:, 0])
        return gradient.to(logits.dtype)


def fused_gradients(key: object, gradient: LazyView) -> list[Tensor | None] | None:
    """The gradients of the head with this key, if `gradient` came untouched from one fused loss."""
    if (flat := moving.flat_rows(gradient.memory.scope, gradient, gradient.like.dim() - 1)) is None:
        return None
    found = fusing.origin_of(flat.memory.node)
    function = getattr(found.node, "function", None)
    if not isinstance(function, LossGradient) or (origin := function.loss.origin) is None:
        return None
    # Each row of the loss must have come home to its own token.
    is_home = len(found.rows) == len(origin.rows) and np.array_equal(origin.rows[found.rows], found.places)
    if origin.node.function.key is key and is_home and fusing.mirrors(found.steps, origin.steps):
        return function.loss.head_gradients(function.upstream)
    return None


class _CrossEntropy(torch.autograd.Function):
    """The loss's node in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, logits: Lazy, loss: Loss, is_grad_enabled: bool) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(logits)
        return loss.value(is_grad_enabled and ctx.needs_input_grad[0])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        loss: Loss | None = ctx.loss
        if loss is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True at first.")
        if not _compat.backward_retains_graph():
            ctx.loss = None
        if isinstance(upstream, Lazy):
            upstream = upstream.read("cross_entropy")
        creates_graph = torch.is_grad_enabled()
        if not creates_graph and not _compat.is_batched(upstream):
            return wrap(loss.gradient(upstream.clone())), None, None
        # Only torch's own backward can be differentiated again, or take a batch of gradients.
        (logits,), loss.sums = ctx.saved_tensors, None
        with _compat.without_subclass_functions(), torch.enable_grad():
            options = {**loss.options._asdict(), "weight": loss.criterion.class_weights}
            plain = F.cross_entropy(logits.to(loss.criterion.dtype), loss.target, **options).to(loss.dtype)
        return torch.autograd.grad(plain, logits, upstream, create_graph=creates_graph)[0], None, None
