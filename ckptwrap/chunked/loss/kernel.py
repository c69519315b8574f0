"""The fused loop, which computes each chunk's logits, its loss and its share of the head's gradients."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptwrap.chunked.lazy.rowwise import add_product_


class Elementwise(NamedTuple):
    """An elementwise operation: "mul" or "div" and a number, "cast" and a dtype, or "tanh" and None."""

    name: str
    operand: Any


class Head(NamedTuple):
    """The operands of a linear map, whether each needs a gradient, and how many tokens to take at a time."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    needs_grad: tuple[bool, ...]
    chunk_tokens: int


@dataclass(frozen=True, eq=False)
class Criterion:
    """The settings of a cross-entropy. `class_weights` is in `dtype`, the precision of every sum."""

    class_weights: Tensor | None
    smoothing: float
    dtype: torch.dtype

    def apply_(self, logits: Tensor, labels: Tensor, factors: Tensor | None) -> Tensor:
        """Return each row's loss. Given `factors`, `logits` is overwritten with the gradient of the weighted losses."""
        weights, classes, labels = self.class_weights, logits.shape[1], labels[:, None]
        spread = self.smoothing / classes
        own = logits.new_full(labels.shape, 1 - self.smoothing)
        if weights is not None:
            own *= weights[labels]
        mass = own + spread * (classes if weights is None else weights.sum())

        logits.sub_(logits.amax(1, keepdim=True))
        expected = own * logits.gather(1, labels)
        if spread:
            expected += spread * (logits.sum(1) if weights is None else logits.mv(weights))[:, None]
        total = logits.exp_().sum(1, keepdim=True)
        if factors is not None:
            factors = factors[:, None]
            logits.mul_(factors * mass / total).scatter_add_(1, labels, -factors * own)
            if spread:
                logits.addcmul_(factors, logits.new_ones(()) if weights is None else weights, value=-spread)
        return (mass * total.log() - expected)[:, 0]


class Sums(NamedTuple):
    """The head's gradients (input, weight, bias), each still to be multiplied by its scale."""

    gradients: list[Tensor | None]
    scales: list[Tensor]


def run(
    head: Head,
    steps: tuple[Elementwise, ...],
    criterion: Criterion,
    tokens: Tensor,
    labels: Tensor,
    factors: Tensor | None,
) -> tuple[Tensor, Sums | None]:
    """Return the loss of each of `tokens` and, given `factors`, the gradients of the losses' weighted sum."""
    hidden, weight, bias = operands = head[:3]
    flat, size = hidden.reshape(-1, hidden.shape[-1]), max(1, min(head.chunk_tokens, len(tokens)))
    losses = flat.new_empty(len(tokens), dtype=criterion.dtype)
    scratch = flat.new_empty(size, len(weight))
    d_hidden, d_weight, d_bias = gradients = [
        t.new_zeros(t.shape, dtype=criterion.dtype) if t is not None and needed and factors is not None else None
        for t, needed in zip(operands, head.needs_grad)
    ]
    lift = columns = losses.new_ones(())
    if factors is not None and weight.dtype == torch.float16 and len(tokens):
        lift, columns = _half_scales(flat, weight, factors, criterion, size)

    def run_chunk(chunk: slice) -> None:
        inputs = flat[tokens[chunk]]
        out = scratch[: len(inputs)]
        logits = torch.mm(inputs, weight.T, out=out) if bias is None else torch.addmm(bias, inputs, weight.T, out=out)
        logits, slope = _apply_steps_(logits, steps, with_slope=factors is not None)
        logits = logits.to(criterion.dtype)
        losses[chunk] = criterion.apply_(logits, labels[chunk], None if factors is None else factors[chunk] * lift)
        if factors is None:
            return
        if slope is not None:
            logits *= slope
        if d_bias is not None:
            d_bias.add_(logits.sum(0))
        gradient = out.copy_(logits)  # no copy if both are one tensor, as in fp32
        del logits, slope
        if d_hidden is not None:
            d_hidden.view(flat.shape).index_add_(0, tokens[chunk], (gradient @ weight).to(criterion.dtype))
        if d_weight is not None:
            add_product_(d_weight, gradient.T, (inputs * columns).to(inputs.dtype))

    for start in range(0, len(tokens), size):
        run_chunk(slice(start, start + size))
    if factors is None:
        return losses, None
    # Scalings commute with the rest of the backward, so they cost no pass over the chunks.
    scale = math.prod(s.operand for s in steps if s.name == "mul") / lift
    scale = scale / math.prod(s.operand for s in steps if s.name == "div")
    return losses, Sums(gradients, [scale, scale / columns, scale])


def _apply_steps_(logits: Tensor, steps: tuple[Elementwise, ...], with_slope: bool) -> tuple[Tensor, Tensor | None]:
    """The logits after `steps`, and the product of the derivatives of the tanh steps."""
    slope = None
    for name, operand in steps:
        if name == "cast":
            logits = logits.to(operand)
        elif name != "tanh":
            getattr(logits, f"{name}_")(operand)
        else:
            logits.tanh_()
            if with_slope:
                own = torch.addcmul(logits.new_ones(()), logits, logits, value=-1)
                slope = own if slope is None else own.mul_(slope)
    return logits, slope


def _half_scales(
    hidden: Tensor, weight: Tensor, factors: Tensor, criterion: Criterion, chunk_tokens: int
) -> tuple[Tensor, Tensor]:
    """Powers of two for the logits' gradient and for each input column, which keep fp16 products in range.

    The loss scale arrives only in backward, too late to save small probabilities from underflow. The powers bound both
    products by 2**15, since no smaller loss scale could cure an overflow here.
    """

    def largest(tensor: Tensor, dim: int | tuple[()] = ()) -> Tensor:
        return torch.maximum(tensor.amax(dim), -tensor.amin(dim)).to(criterion.dtype)

    def below(limit: float, bound: Tensor) -> Tensor:
        return torch.where(bound > 0, limit / bound, 1).log2().floor().exp2()

    bound = largest(factors) * (largest(weight) / 16).clamp(min=1)
    if criterion.class_weights is not None:
        bound = bound * largest(criterion.class_weights)
    return below(2**10, bound), below(2**5, largest(hidden, 0) * chunk_tokens)
