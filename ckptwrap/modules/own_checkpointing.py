"""Has the gradient checkpointing of transformers and diffusers give way to ours, whenever it is switched on."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from ckptwrap import _compat
from ckptwrap.modules.blocks import is_callable

_FUNCTION = _compat.OWN_CHECKPOINT_FUNCTION


def giving_way_to(marker: str) -> property:
    """A property for a module's checkpoint function, which makes it skip the modules with the attribute `marker`."""

    @_compat.frame_skipped
    def read(module: nn.Module) -> Callable[..., Any] | None:
        if _FUNCTION not in module.__dict__:
            raise AttributeError(_FUNCTION)
        own = module.__dict__[_FUNCTION]
        return own if own is None else functools.partial(_checkpoint_unless_marked, own, marker)

    def write(module: nn.Module, function: Any) -> None:
        module.__dict__[_FUNCTION] = function

    return property(read, write)


@_compat.frame_skipped
def _checkpoint_unless_marked(checkpoint: Callable, marker: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    target = function
    if isinstance(target, functools.partial):
        target = target.args[0] if target.args else target.func
    target = getattr(target, "__self__", target)
    if isinstance(target, nn.Module) and target.__dict__.get(marker) is not None:
        return function(*args, **kwargs)
    return checkpoint(function, *args, **kwargs)


def has_own_checkpointing(parts: dict[str, nn.Module]) -> bool:
    return any(hasattr(part, _compat.OWN_CHECKPOINT_FLAG) for part in parts.values())


def self_checkpointed_parts(parts: dict[str, nn.Module], blocks: Collection[str]) -> dict[str, nn.Module]:
    """The modules inside these blocks that transformers or diffusers can checkpoint, and the modules that own them.

    That checkpointing gives way only where both the owner and the checkpointed module have a behaviour.
    """
    inside = {id(part) for name in blocks for part in parts[name].modules()}
    found: set[int] = set()
    for part in parts.values():
        if id(part) in inside and hasattr(part, _compat.OWN_CHECKPOINT_FLAG):
            lists = (child for child in part.children() if isinstance(child, nn.ModuleList))
            found |= {id(part), *(id(member) for members in lists for member in members)}
    found -= {id(parts[name]) for name in blocks}
    return {name: part for name, part in parts.items() if id(part) in found and is_callable(part)}
