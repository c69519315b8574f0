"""A tensor that records row-wise operations, and computes its values only for any other operation.

It works below autograd, so the graph, views, in-place checks and hooks are the ordinary ones. The gradient that
a chunked loss sends back through that graph is lazy too. If it reaches the head having passed exactly the backward
of each recorded step, the head takes the gradients that the loss worked out. If anything else touches it on the
way (a hook, a second use of the logits), it becomes real. Wiring the loss straight to the weight would be shorter,
but would silently skip those.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.chunked.recipe import NO_TOKEN, Elementwise, Recipe, Rows, is_dense, viewed
from ckptwrap.errors import CheckpointError

aten = torch.ops.aten

# These reach for the memory without calling an operator.
_READERS = frozenset(
    {"tolist", "numpy", "data_ptr", "__array__", "__dlpack__", "__repr__", "__format__", "__reduce_ex__"}
    | {"__deepcopy__", "apply_", "map_", "share_memory_"}
)
_RESHAPING_IN_PLACE = frozenset({"squeeze_", "unsqueeze_", "transpose_", "t_", "as_strided_"})
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(eq=False)
class Memory:
    """What a lazy tensor shares with its views. Once `values` exist, they are the truth."""

    recipe: Recipe
    values: Tensor | None = None


class Lazy(Tensor):
    """The part that logits and their gradient have in common."""

    computes_on_demand = True  # so a meter looks at the operators that it runs, not at those that run on it
    memory: Memory
    like: Tensor  # a meta tensor with the same layout and dtype

    def __new__(cls, memory: Memory, like: Tensor) -> "Lazy":
        self = _compat.storageless(cls, like, memory.recipe.projection.device)
        self.memory, self.like = memory, like
        return self

    def rows(self) -> Rows | None:
        """Its rows, while it is still lazy and shows whole ones."""
        return self.memory.recipe.rows(self.like) if self.memory.values is None else None

    def read(self, reason: str) -> Tensor:
        """The real values, outside autograd."""
        memory = self.memory
        if memory.values is None:
            projection = memory.recipe.projection
            for report in projection.reports:
                report.before_computing(memory.recipe.tokens.numel() * memory.recipe.classes * self.like.itemsize)
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(projection.device.type, enabled=False):
                memory.values = memory.recipe.make()
            for report in projection.reports:
                report.materialised.append(reason)
        return viewed(memory.values, self.like)

    def snapshot(self) -> Callable[[], Tensor]:
        """A function that computes a fresh copy of the present values, whatever is later done in place."""
        recipe, like = self.memory.recipe, self.like
        return lambda: viewed(recipe.make(), like)

    def steps_after(self, step: Elementwise) -> tuple[Elementwise, ...] | None:
        """The recipe's steps after one more operation, or None if that cannot be recorded."""
        raise NotImplementedError

    def record(self, op: Any, rows: Rows, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        """The lazy result of `op(self, *args, **kwargs)`, or None if the real values are needed."""
        name, recipe = op.overloadpacket.__name__, self.memory.recipe
        if name in ("clone", "_to_copy"):
            return self._copy(rows, **kwargs)
        if name in ("mul", "div", "mul_", "div_") and not kwargs.get("rounding_mode") and "out" not in kwargs:
            number = _number(args[0])
            step = Elementwise(name.rstrip("_"), number)
        elif op in (aten.tanh.default, aten.tanh_.default):
            number, step = 0, Elementwise("tanh", None)
        else:
            return None
        if number is None or (steps := self.steps_after(step)) is None:
            return None
        operands = () if step.name == "tanh" else (number,)
        in_place = getattr(Tensor, f"{step.name}_")
        if not name.endswith("_"):
            values, apply = self.snapshot(), getattr(Tensor, step.name)
            return self.derive(torch.empty_like(self.like), rows, lambda: apply(values(), *operands), steps)
        if not recipe.is_covered_by(self.like):
            return None
        self.memory.recipe = replace(recipe, steps=steps, make=lambda: in_place(recipe.make(), *operands))
        return self

    def derive(self, like: Tensor, rows: Rows, compute: Callable[[], Tensor], steps: tuple[Elementwise, ...]) -> "Lazy":
        recipe = self.memory.recipe
        return type(self)(Memory(Recipe.laid_out(like, rows, compute, recipe.projection, steps, recipe.loss)), like)

    def _copy(self, rows: Rows, dtype: Any = None, device: Any = None, **options: Any) -> Tensor | None:
        dtype, steps = dtype or self.dtype, self.memory.recipe.steps
        if dtype not in FLOATS or device not in (None, self.device) or options.get("pin_memory"):
            return None
        after = steps if dtype == self.dtype else self.steps_after(Elementwise("cast", (self.dtype, dtype)))
        if after is None:
            return None
        like, values = (
            torch.empty_like(self.like, dtype=dtype, memory_format=options.get("memory_format")),
            self.snapshot(),
        )
        return self.derive(like, rows, lambda: values().to(dtype), after)

    def _view(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        # Under inference mode `reshape` and `to` arrive whole, and they may copy.
        if (result := op.decompose(self, *args, **kwargs)) is not NotImplemented:
            return result
        with torch.inference_mode(self.is_inference()):
            return _compat.tree_map_only(
                Tensor, lambda like: type(self)(self.memory, like), op(self.like, *args, **kwargs)
            )

    def _reshape_in_place(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        if op.overloadpacket.__name__ not in _RESHAPING_IN_PLACE:
            raise CheckpointError(
                f"{op.overloadpacket.__name__}() cannot be applied to the logits of a chunked head, which own no "
                "memory. Use an operation that returns a new tensor, or fit with exact=True."
            )
        self.like = op(viewed(self.like, self.like), *args, **kwargs)
        with _compat.no_dispatch_modes():
            return op(self, *args, **kwargs)

    @classmethod
    @_compat.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        with _compat.without_subclass_functions():
            if getattr(func, "__name__", None) in _READERS and isinstance(args[0], Lazy):
                values = args[0].read(func.__name__.strip("_"))
                args = (values.detach().requires_grad_(args[0].requires_grad), *args[1:])
            return func(*args, **(kwargs or {}))

    @classmethod
    @_compat.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.mul.Tensor and not isinstance(args[0], Lazy):
            args = args[::-1]
        if args and isinstance(self := args[0], Lazy):
            if torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
                return self._reshape_in_place(op, args[1:], kwargs)
            if (op.is_view or op is aten._unsafe_view.default) and op is not aten.view.dtype:
                return self._view(op, args[1:], kwargs)
            if (rows := self.rows()) and (result := self.record(op, rows, args[1:], kwargs)) is not None:
                return result
        return _on_real_values(op, args, kwargs)


class Gradient(Lazy):
    """The gradient of a chunked loss with respect to logits, on its way back to the head."""

    def steps_after(self, step: Elementwise) -> tuple[Elementwise, ...] | None:
        steps = self.memory.recipe.steps
        mirrored = Elementwise("cast", step.operand[::-1]) if step.name == "cast" else step
        return steps[:-1] if steps[-1:] == (mirrored,) else None

    def record(self, op: Any, rows: Rows, args: tuple, kwargs: dict[str, Any]) -> Tensor | None:
        values, steps = self.snapshot(), self.memory.recipe.steps
        if op is aten.tanh_backward.default and isinstance(output := args[0], Lazy):
            if not steps or steps[-1].name != "tanh" or output.memory.recipe.steps != steps:
                return None
            outputs = output.snapshot()
            return self.derive(torch.empty_like(self.like), rows, lambda: op(values(), outputs()), steps[:-1])
        if op in (aten.slice_backward.default, aten.select_backward.default):
            return self._pad(op, rows, *args)
        # The backward of an in-place operation on a view copies the gradient out and back with these two.
        if op is aten.new_empty_strided.default and tuple(args[0]) == self.shape:
            like = self.like.new_empty_strided(*args)
            same_kind = kwargs.get("dtype") in (None, self.dtype) and kwargs.get("device") in (None, self.device)
            return self.derive(like, rows, values, steps) if same_kind and is_dense(like) else None
        if op is aten.copy_.default and isinstance(source := args[0], Gradient):
            return self._overwrite(source)
        return super().record(op, rows, args, kwargs)

    def _pad(self, op: Any, rows: Rows, shape: list[int], dim: int, *where: int) -> Tensor | None:
        values, like = self.snapshot(), self.like.new_empty(shape)
        dim %= len(shape)
        axis = rows.axis + (op is aten.select_backward.default and dim <= rows.axis)
        if tuple(shape) != self.shape:
            if dim == axis:
                return None
            tokens = op(rows.tokens - NO_TOKEN, [*shape[:axis], *shape[axis + 1 :]], dim - (dim > axis), *where)
            rows = Rows(axis, tokens + NO_TOKEN)
        return self.derive(like, rows, lambda: op(values(), shape, dim, *where), self.memory.recipe.steps)

    def _overwrite(self, source: "Gradient") -> Tensor | None:
        rows, alike = (
            source.rows(),
            (source.shape, source.dtype, source.device) == (self.shape, self.dtype, self.device),
        )
        if not (rows and alike and self.memory.recipe.is_covered_by(self.like)):
            return None
        self.memory.recipe = source.derive(self.like, rows, source.snapshot(), source.memory.recipe.steps).memory.recipe
        return self


def is_lazy(tensor: Tensor) -> bool:
    """Whether this stands in for logits or their gradient. Such a tensor has a size but no storage of its own."""
    return isinstance(tensor, Lazy)


def _number(operand: Any) -> float | None:
    if type(operand) is Tensor and operand.dim() == 0 and not operand.requires_grad:
        operand = operand.item()
    return operand if isinstance(operand, int | float) else None


def _on_real_values(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    originals: dict[int, Lazy] = {}

    def read(lazy: Lazy) -> Tensor:
        values = lazy.read(op.overloadpacket.__name__.lstrip("_"))
        originals[id(values)] = lazy
        return values

    args, kwargs = _compat.tree_map_only(Lazy, read, (args, kwargs))
    made = op(*args, **kwargs)
    if type(made) is Tensor and id(made) not in originals:
        for report in next(iter(originals.values())).memory.recipe.projection.reports:
            report.after_reading(made.numel() * made.itemsize)
    # An in-place operator must return the very tensor that it was given.
    return _compat.tree_map_only(Tensor, lambda result: originals.get(id(result), result), made)
