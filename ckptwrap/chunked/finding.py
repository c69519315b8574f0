"""Finds a model's output heads, and says when one cannot be chunked."""

from torch import nn

from ckptwrap import _compat
from ckptwrap.chunked.head import is_ordinary


def find_heads(model: nn.Module) -> dict[str, nn.Module]:
    """Candidate heads by qualified name: those that the model declares, or else its last widest `Linear`."""
    names = {module: name for name, module in model.named_modules()}
    # Wrappers such as DDP hide the method, so every submodule is asked.
    heads = [head for module in names if (head := _declared_head(module)) in names]
    if not heads and (linears := _linears(model)):
        heads = [max(reversed(linears), key=lambda linear: linear.out_features)]
    return {names[module]: module for head in heads if head is not None for module in _unwrapped(head)}


def why_not(model: nn.Module, name: str) -> str | None:
    """Why the head called `name` cannot be chunked, as far as can be told without running it, or None."""
    head = model.get_submodule(name)
    parts = name.split(".") if name else []
    path = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
    units = sum(_compat.is_sharding(type(module)) for module in path)
    if _compat.is_sharding(type(head)) or units > 1:
        return (
            f"'{name}' is sharded on its own, so its weight is gone by the time of the loss. "
            "Leave it in the root FSDP group."
        )
    if not isinstance(head, nn.Linear):
        return (
            f"'{name}' ({type(head).__module__}.{type(head).__name__}) is not a plain linear map. Only an nn.Linear "
            "can be chunked; with peft, leave the head out of target_modules."
        )
    # Between steps, a sharded root holds only pieces of the weight that its forward will see.
    if not units and not is_ordinary(head.weight):
        return (
            f"the weight of '{name}' is quantised, distributed or not loaded. "
            "Keep the head as an ordinary floating-point tensor."
        )
    if _compat.has_output_hooks(head):
        return f"'{name}' has hooks that may read its whole output or gradient. Remove them."
    return None


def _declared_head(module: nn.Module) -> nn.Module | None:
    try:
        head = module.get_output_embeddings()  # type: ignore[operator]
    except (AttributeError, NotImplementedError):
        return None
    return head if isinstance(head, nn.Module) else None


def _linears(module: nn.Module) -> list[nn.Linear]:
    return [child for child in module.modules() if isinstance(child, nn.Linear)]


def _unwrapped(head: nn.Module) -> list[nn.Module]:
    """The layers inside a wrapper that holds only copies of one `Linear`, as peft's `modules_to_save` does."""
    linears = _linears(head)
    copies = len({(linear.in_features, linear.out_features) for linear in linears}) == 1
    return list(linears) if copies else [head]
