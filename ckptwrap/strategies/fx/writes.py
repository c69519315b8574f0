"""Which values of a graph may share memory, and which are overwritten, as far as the operators' names tell.

A write that this misses is still seen by the engine, which then keeps that segment's activations or raises.
"""

import collections
import functools
import operator
from collections.abc import Iterable

import torch
from torch import fx, nn

from ckptwrap import _compat
from ckptwrap.strategies.layers.groups import may_pass_input

_WRITING_OPERATORS = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"}
# These may return their input, although no schema says so.
_PASSING_NAMES = ("dropout", "type_as", "getitem", "pos", "broadcast", "atleast", "einsum", "meshgrid")


def _name(node: fx.Node) -> str:
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    return name.partition(".")[0].removeprefix("__").removesuffix("__")


@functools.cache
def _may_return_input(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None)
    if packet is None or not hasattr(packet, "overloads"):
        return True
    schemas = (_compat.schema(getattr(packet, overload)) for overload in packet.overloads())
    aliases = (result.alias_info for schema in schemas for result in schema.returns)
    return any(alias is not None and not alias.is_write for alias in aliases)


def _written(node: fx.Node, layer: nn.Module | None) -> list[fx.Node]:
    if isinstance(out := node.kwargs.get("out"), fx.Node):
        return [out]
    if layer is not None:
        in_place = getattr(layer, "inplace", False)
    else:
        name = _name(node)
        is_suffixed = name.endswith("_") and name not in ("and_", "or_", "not_", "is_")
        in_place = is_suffixed or name in _WRITING_OPERATORS or node.kwargs.get("inplace")
    return node.all_input_nodes[:1] if in_place else []


def _viewed(node: fx.Node, layer: nn.Module | None) -> list[fx.Node]:
    if layer is not None:
        is_view = may_pass_input(layer)
    elif any(word in _name(node) for word in _PASSING_NAMES):
        is_view = True
    elif node.target is getattr:
        is_view = node.args[1] not in ("shape", "dtype", "device", "ndim")
    else:
        is_view = node.target is not getattr(operator, _name(node), None) and _may_return_input(_name(node))
    return node.all_input_nodes[:1] if is_view else []


class Writes:
    """For each storage behind a graph's values, the last step that overwrites it."""

    def __init__(self, module: fx.GraphModule, steps: list[fx.Node]) -> None:
        self._bases: dict[fx.Node, object] = {}
        self._last: dict[object, int] = {}  # the last step that writes each base
        for position, node in enumerate(steps):
            layer = module.get_submodule(str(node.target)) if node.op == "call_module" else None
            written = _written(node, layer)
            for source in written or _viewed(node, layer):
                self._bases[node] = self._base(source)
            for source in written:
                self._last[self._base(source)] = position

    def _base(self, node: fx.Node) -> object:
        return node.target if node.op == "get_attr" else self._bases.get(node, node)

    def overwritten(self, values: Iterable[fx.Node], cut: int) -> int:
        """The largest number of `values` that share a storage which is written after `cut`, or 0 if none is."""
        distinct = {value.target if value.op == "get_attr" else value: value for value in values}.values()
        bases = collections.Counter(base for base in map(self._base, distinct) if self._last.get(base, -1) >= cut)
        return max(bases.values(), default=0)
