"""Random results, kept for a replay that cannot draw them again because other threads share the generator."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import memory, operators
from ckptwrap.errors import ReplayError


class Draws(_compat.DispatchMode):
    """Records what random operators return and write. After `rewind()` it hands that back without running them."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name
        self._kept: list[tuple[Any, Any, list[Tensor]]] = []
        self._pending: Iterator | None = None

    def rewind(self) -> "Draws":
        self._pending = iter(self._kept)
        return self

    @_compat.untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = operators.facts_of(func)
        if not facts.draws(args, kwargs):
            return func(*args, **kwargs)
        written = facts.written(args, kwargs)
        if self._pending is None:
            result = func(*args, **kwargs)
            in_place = bool(written) and result is written[0]
            copies = [tensor.to(torch.bool, copy=True) if facts.is_mask else tensor.clone() for tensor in written]
            self._kept.append((func, None if in_place else _cloned(result), copies))
            return result
        recorded, result, copies = next(self._pending, (None, None, []))
        if recorded is not func:
            raise ReplayError(
                f"the replay of {self._name} draws other random numbers than its forward ({func}). Something that "
                "it reads changed in between. Pass that as an argument, or leave this module unwrapped."
            )
        for tensor, copy in zip(written, copies):
            tensor.copy_(copy)
        return written[0] if result is None else _cloned(result)


def _cloned(result: Any) -> Any:
    return _compat.tree_map_only(Tensor, memory.exact_clone, result)
