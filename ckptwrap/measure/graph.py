"""Walks autograd's graph."""

from typing import Any

from torch import Tensor


def nodes_behind(roots: list[Any]) -> dict[Any, None]:
    """Return these autograd nodes and all that they depend on, in an order that is the same on every run."""
    seen: dict[Any, None] = {}
    pending = roots[:]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            # torch 2.13 frees nodes that Python has seen by recursion, which overflows the stack in a deep graph.
            # With the last reference in a list, they are freed by Python, which limits the depth.
            following = node.metadata["ckptwrap"] = [each for each, _ in node.next_functions]
            pending += following
    return seen


def leaves_of(tensors: list[Tensor]) -> list[Any]:
    """Return the nodes behind these tensors that would accumulate into a `.grad`."""
    return [node for node in nodes_behind([tensor.grad_fn for tensor in tensors]) if hasattr(node, "variable")]
