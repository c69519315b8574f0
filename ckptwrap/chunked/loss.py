"""Lazy logits, and the cross-entropy that runs on them in chunks."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.chunked import kernel
from ckptwrap.chunked.lazy import Gradient, Lazy, Memory
from ckptwrap.chunked.recipe import Elementwise, Recipe, Rows


class Logits(Lazy):
    """What a chunked head returns."""

    def steps_after(self, step: Elementwise) -> tuple[Elementwise, ...]:
        return (*self.memory.recipe.steps, step)

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is F.cross_entropy and isinstance(args[0], Logits):
            with _compat.without_subclass_functions():
                return _cross_entropy(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


class _LossKeywords(NamedTuple):
    """The keyword arguments of `cross_entropy`."""

    weight: Tensor | None = None
    size_average: bool | None = None
    ignore_index: int = -100
    reduce: bool | None = None
    reduction: str = "mean"
    label_smoothing: float = 0.0


def _cross_entropy(logits: Logits, target: Tensor, **keywords: Any) -> Tensor:
    rows = logits.rows()
    if (
        rows
        and keywords.keys() <= set(_LossKeywords._fields)
        and _covers(logits, rows, target, _LossKeywords(**keywords))
    ):
        loss = _Loss(logits, rows, target, _LossKeywords(**keywords))
        return _CrossEntropy.apply(logits, loss, torch.is_grad_enabled() and logits.requires_grad)
    # Wrong arguments come this way too, and get torch's own error.
    logits.read("cross_entropy")
    return F.cross_entropy(logits, target, **keywords)


def _result_dtype(tensor: Tensor) -> torch.dtype:
    widened = torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64
    return torch.float32 if widened else tensor.dtype


def _covers(logits: Logits, rows: Rows, target: Tensor, options: _LossKeywords) -> bool:
    weight = options.weight
    return (
        rows.axis == min(1, logits.dim() - 1)
        and type(target) is Tensor
        and (target.dtype, target.shape, target.device) == (torch.long, rows.tokens.shape, logits.device)
        and options.size_average is None
        and options.reduce is None
        and options.reduction in ("mean", "sum", "none")
        and 0 <= options.label_smoothing <= 1
        and not _compat.in_transform()
        and (
            weight is None
            or (
                (weight.shape, weight.device) == ((logits.shape[rows.axis],), logits.device)
                and _result_dtype(weight) == _result_dtype(logits)
                and not weight.requires_grad
            )
        )
    )


class _Loss:
    """One cross-entropy on lazy logits: its value, and its gradient for the head or for the logits."""

    def __init__(self, logits: Logits, rows: Rows, target: Tensor, options: _LossKeywords) -> None:
        self.recipe, self.values, self.like = logits.memory.recipe, logits.snapshot(), logits.like
        self.rows, self.options, self.dtype = rows, options, _result_dtype(logits)
        self.target = target.clone(memory_format=torch.contiguous_format)
        self.kept = (self.target.view(-1) != options.ignore_index).nonzero()[:, 0]
        self.labels = self.target.view(-1)[self.kept]
        if len(wrong := self.labels[(self.labels < 0) | (self.labels >= self.recipe.classes)]):
            raise IndexError(
                f"Target {int(wrong[0])} is out of bounds. Labels must be in [0, {self.recipe.classes}), or equal "
                f"to ignore_index ({options.ignore_index})."
            )
        wide = torch.float64 if torch.float64 in (self.dtype, self.recipe.projection.dtype) else torch.float32
        weights = None if options.weight is None else options.weight.to(wide, copy=True)
        self.criterion = kernel.Criterion(weights, options.label_smoothing, wide)
        self.divisor: Tensor | int = 1
        if options.reduction == "mean" and len(self.labels):
            self.divisor = len(self.labels) if weights is None else weights[self.labels].sum()
        self.sums: kernel.Sums | None = None

    def value(self, with_gradients: bool) -> Tensor:
        # Unreduced, each token has its own upstream gradient, so the weight's cannot be summed yet.
        reduction = self.options.reduction
        losses, self.sums = self._run(self._ones() if with_gradients and reduction != "none" else None)
        for report in self.recipe.projection.reports:
            report.chunked += 1
        if reduction == "none":
            losses = losses.new_zeros(self.target.numel()).index_copy_(0, self.kept, losses)
            return losses.view(self.target.shape).to(self.dtype, copy=True)
        if reduction == "mean" and not len(losses):
            return losses.mean().to(self.dtype)  # NaN, with zero gradients, as in torch
        return (losses.sum() / self.divisor).to(self.dtype)

    def head_gradients(self, upstream: Tensor) -> list[Tensor | None]:
        # Given away, so that they are scaled and accumulated without a copy. A second backward runs the loop again.
        sums, self.sums = self.sums, None
        if self.options.reduction == "none":
            sums, upstream = self._run(self._factors(upstream))[1], upstream.new_ones(())
        sums = sums or self._run(self._ones())[1]
        assert sums is not None
        factor = upstream.to(self.criterion.dtype) / self.divisor
        return [None if g is None else g.mul_(scale * factor) for g, scale in zip(sums.gradients, sums.scales)]

    def logits_gradient(self, upstream: Tensor) -> Tensor:
        logits = self.values().movedim(self.rows.axis, -1)
        flat = logits.reshape(-1, self.recipe.classes)
        kept = flat[self.kept].to(self.criterion.dtype)
        self.criterion.apply_(kept, self.labels, self._factors(upstream))
        gradient = flat.new_zeros(flat.shape).index_copy_(0, self.kept, kept.to(flat.dtype))
        return gradient.view(logits.shape).movedim(-1, self.rows.axis)

    def _ones(self) -> Tensor:
        return torch.ones_like(self.labels, dtype=self.criterion.dtype)

    def _factors(self, upstream: Tensor) -> Tensor:
        return upstream.expand(self.target.shape).reshape(-1)[self.kept].to(self.criterion.dtype) / self.divisor

    def _run(self, factors: Tensor | None) -> tuple[Tensor, kernel.Sums | None]:
        projection = self.recipe.projection
        tokens = self.rows.tokens.reshape(-1).to(projection.device)[self.kept]
        with torch.no_grad(), torch.autocast(projection.device.type, enabled=False):
            return kernel.run(projection, self.recipe.steps, self.criterion, tokens, self.labels, factors)


class Upstream(NamedTuple):
    """A loss, and the gradient that backward brought to it."""

    loss: _Loss
    gradient: Tensor


class _CrossEntropy(torch.autograd.Function):
    """The loss's node in the autograd graph."""

    @staticmethod
    def forward(ctx: Any, logits: Logits, loss: _Loss, with_gradients: bool) -> Tensor:
        ctx.loss = loss
        ctx.save_for_backward(logits)
        return loss.value(with_gradients)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        loss: _Loss | None = ctx.loss
        if loss is None:
            raise RuntimeError("Trying to backward through the graph a second time. Pass retain_graph=True at first.")
        if not _compat.backward_retains_graph():
            ctx.loss = None
        if torch.is_grad_enabled():  # create_graph: only torch's own backward can be differentiated again
            (logits,), loss.sums = ctx.saved_tensors, None
            with _compat.without_subclass_functions():
                options = {**loss.options._asdict(), "weight": loss.criterion.class_weights}
                plain = F.cross_entropy(logits.to(loss.criterion.dtype), loss.target, **options).to(loss.dtype)
            return torch.autograd.grad(plain, logits, upstream, create_graph=True)[0], None, None
        like, source = torch.empty_like(loss.like), Upstream(loss, upstream.clone())
        recipe = Recipe.laid_out(
            like,
            loss.rows,
            lambda: source.loss.logits_gradient(source.gradient),
            loss.recipe.projection,
            loss.recipe.steps,
            source,
        )
        return Gradient(Memory(recipe), like), None, None
