"""The behaviour that makes a head return lazy logits, and the head's node in the autograd graph."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ckptwrap import _compat, contexts
from ckptwrap._pickling import pickled_as
from ckptwrap.chunked.lazy import FLOATS, Gradient, Memory
from ckptwrap.chunked.loss import Logits
from ckptwrap.chunked.projection import Projection
from ckptwrap.chunked.recipe import NO_TOKEN, Recipe, Rows

# Every chunk streams the whole weight and its gradient through memory, so with fewer tokens the loop is slow.
MIN_CHUNK_TOKENS = 128
# More tokens gain no speed, and use up the range of fp16.
MAX_CHUNK_TOKENS = 4096


@pickled_as("chunked head")
@dataclass(frozen=True)
class ChunkedHead:
    """Makes a linear head return lazy logits, whose cross-entropy runs a chunk of tokens at a time.

    `chunk_bytes` is the size of one chunk's fp32 logits; a chunk has between 128 and 4096 tokens whatever it says.
    """

    chunk_bytes: int = 16 * 2**20
    exact = False  # it changes the order of sums, which `verify` allows for

    def __post_init__(self) -> None:
        if type(self.chunk_bytes) is not int or self.chunk_bytes <= 0:
            raise ValueError(f"chunk_bytes must be a positive integer, got {self.chunk_bytes!r}")

    @_compat.frame_skipped
    def call(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled() or contexts.state.disabled:
            return forward(module, *args, **kwargs)
        if torch.compiler.is_compiling() and not _compat.may_break_graph():
            _warn_of_full_graph()
            return forward(module, *args, **kwargs)
        return self._defer(module, forward, args, kwargs)

    @_compat.never_compiled
    def _defer(self, module: nn.Module, forward: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
        if _compat.in_transform() or not isinstance(module, nn.Linear) or _compat.is_fsdp2(type(module)):
            return forward(module, *args, **kwargs)
        with _Deferring(self.chunk_bytes):
            return forward(module, *args, **kwargs)


@_compat.run_while_compiling
def _warn_of_full_graph() -> None:
    if not _compat.is_exporting():
        warnings.warn(
            "the loss is not chunked inside a graph that is compiled with fullgraph=True, so the step holds all the "
            "logits. Compile each block on its own, or allow graph breaks.",
            stacklevel=1,
        )


class _Deferring(TorchFunctionMode):
    """Defers `linear` and leaves the rest of a forward alone, so a subclass that does more is still right."""

    def __init__(self, chunk_bytes: int) -> None:
        super().__init__()
        self.chunk_bytes = chunk_bytes

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        if func is F.linear and (logits := self._defer(*args, **(kwargs or {}))) is not None:
            return logits
        return func(*args, **(kwargs or {}))

    def _defer(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
        operands = [t for t in (input, weight, bias) if t is not None]
        if not all(is_ordinary(t) and t.device == weight.device for t in operands):
            return None
        if weight.dim() != 2 or len(weight) < 2 or input.shape[-1:] != weight.shape[1:]:
            return None
        dtypes = {_product_dtype(t) for t in operands}
        if len(dtypes) > 1 or (bias is not None and bias.shape != weight.shape[:1]):
            return None
        chunk = min(max(self.chunk_bytes // (4 * len(weight)), MIN_CHUNK_TOKENS), MAX_CHUNK_TOKENS)
        return _Head.apply(input, weight, bias, Projection(input, weight, bias, dtypes.pop(), chunk))


def is_ordinary(tensor: Tensor) -> bool:
    """Whether this is a dense floating-point tensor with values, and not a quantised or distributed stand-in."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype in FLOATS
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested)
        and tensor.numel() > 0
    )


def _product_dtype(tensor: Tensor) -> torch.dtype:
    if torch.is_autocast_enabled(tensor.device.type) and tensor.dtype != torch.float64:
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


class _Head(torch.autograd.Function):
    """The head's node in the autograd graph. Its forward computes nothing, and returns lazy logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, projection: Projection) -> Tensor:
        ctx.key, ctx.dtype = projection.key, projection.dtype
        # DDP sends an undefined gradient to outputs that the loss did not use. As zeros it would be logits-sized.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight)
        shape = hidden.shape[:-1]
        like = torch.empty(*shape, len(weight), dtype=projection.dtype, device="meta")
        rows = Rows(len(shape), torch.arange(shape.numel(), device="cpu").view(shape))
        return Logits(Memory(Recipe.laid_out(like, rows, projection.logits, projection, ())), like)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        if isinstance(gradient, Gradient) and _is_untouched(gradient, ctx.key):
            loss, upstream = gradient.memory.recipe.loss
            return *loss.head_gradients(upstream), None
        hidden, weight = ctx.saved_tensors
        flat, needs = gradient.reshape(-1, len(weight)), ctx.needs_input_grad
        return (
            (flat @ weight.to(ctx.dtype)).view(hidden.shape) if needs[0] else None,
            flat.T @ hidden.reshape(len(flat), -1).to(ctx.dtype) if needs[1] else None,
            flat.sum(0) if needs[2] else None,
            None,
        )


def _is_untouched(gradient: Gradient, key: object) -> bool:
    """Whether backward undid every recorded step, and brought each row of the loss home to its own token."""
    recipe, rows = gradient.memory.recipe, gradient.rows()
    if recipe.projection.key is not key or recipe.steps or not rows or rows.axis != gradient.dim() - 1:
        return False
    tokens = rows.tokens.reshape(-1)
    places = (tokens != NO_TOKEN).nonzero()[:, 0]
    return len(places) == recipe.loss.loss.rows.tokens.numel() and torch.equal(tokens[places], places)
