"""The size of each node's result, from a run on tensors that have a shape and no memory."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, fx, nn

from ckptwrap import _compat
from ckptwrap.contexts import disable_checkpointing


def require_graph_module(value: object) -> None:
    if not isinstance(value, fx.GraphModule):
        raise TypeError(f"expected a GraphModule, not {type(value).__name__}. Trace it with torch.fx.symbolic_trace.")


def label(node: fx.Node, name: str, value: object) -> None:
    """Set an attribute of `node`, and the same entry of its `meta`, which is all that a copy of the graph keeps."""
    setattr(node, name, value)
    node.meta[name] = value


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in _compat.tree_leaves(tree) if isinstance(leaf, Tensor) and leaf.layout is torch.strided]


class MetaInfoProp(fx.Interpreter):
    """Sets each node's `activation_size` in `run(*sample)`, without allocating activations or changing the module.

    The size is the bytes of new memory in the node's result: none for a view, an operator in place, or a weight.
    The sample may be on the meta device.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        require_graph_module(module)
        super().__init__(module)
        self.extra_traceback = False
        self._mode = _compat.fake_tensor_mode(allow_non_fake_inputs=True)
        self._fakes: dict[int, Tensor] = {}
        self._sizes: dict[fx.Node, tuple[int, int]] = {}

    def run(self, *sample: Any, **options: Any) -> Any:
        module = self.module
        weights = [*module.parameters(), *module.buffers()]
        device = weights[0].device if weights else torch.device("cpu")
        self._fakes = {id(weight): self._fake(weight, weight.device) for weight in weights}
        fakes = _compat.tree_map_only(Tensor, lambda t: self._fake(t, device if t.is_meta else t.device), sample)
        with ExitStack() as stack:
            for part in module.modules():  # a module that caches a tensor would be left with a fake one
                stack.callback(object.__setattr__, part, "__dict__", vars(part))
                object.__setattr__(part, "__dict__", dict(vars(part)))
            with self._mode, torch.no_grad(), disable_checkpointing():
                result = super().run(*fakes, **options)
        for node, (new_bytes, result_bytes) in self._sizes.items():
            label(node, "activation_size", new_bytes)
            node.meta["result_bytes"] = result_bytes
        return result

    def _fake(self, tensor: Tensor, device: torch.device) -> Tensor:
        # A scalar keeps its value: BatchNorm reads its count of batches.
        value = tensor.item() if tensor.dim() == 0 and not tensor.is_meta else None
        with self._mode:
            if value is not None:
                return torch.tensor(value, dtype=tensor.dtype, device=device)
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = super().get_attr(target, args, kwargs)
        if isinstance(value, Tensor) and id(value) not in self._fakes:
            return self._mode.from_tensor(value)
        return self._fakes.get(id(value), value)

    def call_module(self, target: Any, args: Any, kwargs: Any) -> Any:
        part: nn.Module = self.fetch_attr(target)
        state = {name: self._fakes[id(real)] for name, real in (*part.named_parameters(), *part.named_buffers())}
        return torch.func.functional_call(part, state, tuple(args), kwargs)

    def run_node(self, node: fx.Node) -> Any:
        try:
            result = super().run_node(node)
        except RuntimeError as error:
            raise ValueError(f"cannot find the size of node '{node.name}' from the sample's shapes: {error}") from error
        inputs = _tensors([self.env[source] for source in node.all_input_nodes])
        old = [tensor.untyped_storage() for tensor in inputs]
        tensors = [] if node.op == "get_attr" else _tensors(result)
        new = [tensor for tensor in tensors if not any(tensor.untyped_storage() is storage for storage in old)]
        self._sizes[node] = sum(tensor.nbytes for tensor in new), sum(tensor.nbytes for tensor in tensors)
        return result
