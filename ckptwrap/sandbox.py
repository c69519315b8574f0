"""Trial steps that leave no trace on weights, gradients, buffers, attributes or generators."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.engine import generators, memory, operators
from ckptwrap.engine.blueprint import Build
from ckptwrap.engine.habits import Habits
from ckptwrap.engine.slots import Slots
from ckptwrap.engine.survey import Survey
from ckptwrap.engine.world import enclosed

Step = Callable[[], Tensor]


class _StateSlots(Slots):
    """Small buffers are copied. Larger ones and weights stay themselves, and `_WriteGuard` looks after them."""

    def __init__(self) -> None:
        super().__init__(Habits(), None)
        self.guarded: dict[int, Tensor] = {}

    def add(self, tensor: Tensor, name: str, is_argument: bool) -> Any:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(f"'{name}' of a lazy module has no shape yet. Run one forward first.")
        self.devices[tensor.device] = None
        if not (tensor.requires_grad or memory.is_weight(tensor)) and memory.size_of(tensor) <= memory.SMALL_BYTES:
            return super().add(tensor, name, False)
        if memory.is_dense(tensor):
            self.guarded[id(tensor.untyped_storage())] = tensor
        return tensor

    def add_parameter(self, weight: Tensor, name: str) -> Any:
        return self.add(weight, name, False)


class _WriteGuard(_compat.DispatchMode):
    """Copies a guarded storage before the first operator that writes it."""

    def __init__(self, guarded: dict[int, Tensor], copies: dict[int, Any]) -> None:
        super().__init__()
        self._guarded, self._copies = guarded, copies

    @_compat.untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for tensor in operators.facts_of(func).written(args, kwargs):
            key = id(storage := tensor.untyped_storage()) if memory.is_dense(tensor) else 0
            if key in self._guarded and key not in self._copies:
                self._copies[key] = storage, memory.copy_of(storage)
        return func(*args, **kwargs)


class Sandbox:
    """Runs `step` any number of times, each from the state that the model was in at the start."""

    def __init__(self, model: nn.Module, step: Step) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function that runs forward and returns the loss, not {step!r}.")
        self._model, self._step = model, step
        self._copies: dict[int, Any] = {}  # of the guarded storages that the step is known to write
        self._guard: _WriteGuard | None = None
        self._has_run = False
        self.sources: list[generators.Source] = []

    @contextmanager
    def trial(self) -> Iterator[None]:
        """What happens to the model inside this block is undone. Wrap and unwrap modules outside it."""
        _compat.start_fsdp(self._model)
        slots = _StateSlots()
        survey = Survey(slots)
        blueprints = [survey.describe(value, "the step") for value in (self._model, *enclosed(self._step))]
        self.sources = survey.generators + generators.global_sources(slots.devices)
        # FSDP moves its weights between storages, and no forward writes to them.
        sharded = any(module.sharded for module in survey.modules)
        guarded = {key: t for key, t in slots.guarded.items() if not (sharded and memory.is_weight(t))}
        self._guard = None if self._has_run else _WriteGuard(guarded, self._copies)
        with Build({}, is_replay=False) as build:
            build.callback(generators.write_states, self.sources, generators.read_states(self.sources))
            build.callback(self._put_back, [(tensor, tensor.data) for tensor in guarded.values()])
            for blueprint in blueprints:
                build(blueprint)
            build.enter_context(torch.enable_grad())
            build.enter_context(_compat.parallel_trial(self._model))
            yield
        self._has_run = True

    def _put_back(self, data: list[tuple[Tensor, Tensor]]) -> None:
        for storage, copy in self._copies.values():
            memory.bytes_of(storage)[: copy.nbytes()].copy_(memory.bytes_of(copy))
        for tensor, own in data:
            if not tensor.is_set_to(own):
                tensor.data = own

    def forward(self) -> Any:
        if self._guard is None:
            return self._step()
        with self._guard:
            return self._step()

    @contextmanager
    def gradients_set_aside(self, *, allocated: bool) -> Iterator[None]:
        """Give backward other gradients to write to: none, or zeros."""
        with ExitStack() as stack:
            for grad in _compat.bucket_views(self._model):
                stack.callback(grad.copy_, grad.clone())
            stack.enter_context(_compat.fsdp_gradients_set_aside(self._model))
            for parameter in self._model.parameters():
                _compat.set_gradient_aside(parameter, stack)
                stack.enter_context(_compat.without_post_accumulate_hooks(parameter))
                parameter.grad = torch.zeros_like(parameter) if allocated and parameter.requires_grad else None
            yield


def loss_of(result: Any) -> Tensor:
    loss = result.get("loss", result) if isinstance(result, dict) else getattr(result, "loss", result)
    if not isinstance(loss, Tensor):
        raise TypeError(f"step must return the loss, a tensor, not {type(loss).__name__}. It must not call backward.")
    if loss.numel() != 1:
        raise ValueError(f"step must return a scalar loss, not a tensor of shape {list(loss.shape)}.")
    if not loss.requires_grad:
        raise ValueError("the loss that step returned does not require grad: it is detached, or the model is frozen.")
    return loss


def nodes_behind(tensors: list[Tensor]) -> dict[Any, None]:
    """Every autograd node that these tensors depend on, in an order that is the same on every run."""
    seen: dict[Any, None] = {}
    pending = [tensor.grad_fn for tensor in tensors]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen[node] = None
            pending += [following for following, _ in node.next_functions]
    return seen


def leaves_of(loss: Tensor) -> list[Any]:
    """The nodes that would accumulate into a `.grad`."""
    return [node for node in nodes_behind([loss]) if hasattr(node, "variable")]


@contextmanager
def gradients_discarded(leaves: list[Any]) -> Iterator[None]:
    """Backward computes these leaves' gradients and drops them, which needs no memory for a second set."""
    with ExitStack() as stack:
        for node in leaves:
            stack.callback(node.register_prehook(lambda _: (None,)).remove)
            stack.enter_context(_compat.without_post_accumulate_hooks(node.variable))
        yield


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
