"""Trial steps that leave no trace on weights, gradients, buffers, attributes or generators."""

import ctypes
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.engine import operators
from ckptwrap.snapshot import generators, memory
from ckptwrap.snapshot.call import carried
from ckptwrap.snapshot.history import History
from ckptwrap.snapshot.nodes import Rewind
from ckptwrap.snapshot.objects import ModuleState
from ckptwrap.snapshot.tensors import Found, StandIn
from ckptwrap.snapshot.walk import Walk

Step = Callable[[], Tensor]


class _Tensors(Found):
    """Every tensor stays on its own memory, and the sandbox puts back what a trial writes there."""

    def __init__(self) -> None:
        super().__init__(History())
        self.dense: list[Tensor] = []
        self.names: dict[int, str] = {}  # of those, by id

    def add(self, tensor: Tensor, name: str, is_argument: bool) -> Any:
        self.devices[tensor.device] = None
        is_buffer = not (tensor.requires_grad or memory.is_weight(tensor))
        if not memory.is_dense(tensor):
            return super().add(tensor, name, False) if is_buffer else tensor
        self.dense.append(tensor)
        self.names[id(tensor)] = name
        return StandIn(tensor) if is_buffer else tensor


class _Backups(_compat.DispatchMode):
    """Copies in host memory of the storages that a trial may write.

    Buffers and small weights are copied beforehand, since a kernel may write them by address. As a mode, this copies a
    large weight before the first operator that writes it. A kernel's write to one shows only afterwards.
    """

    sees_only_writes = True

    def __init__(self, tensors: list[Tensor], names: dict[int, str]) -> None:
        super().__init__()
        self._guarded = {weakref.ref(tensor.untyped_storage()) for tensor in tensors}
        self._copies: dict[weakref.ref, tuple[torch.UntypedStorage, bytes]] = {}
        self._checksums: dict[weakref.ref, tuple[str, int]] = {}
        for tensor in tensors:
            if memory.size_of(tensor) <= memory.SMALL_BYTES or not memory.is_weight(tensor):
                self._copy(tensor.untyped_storage())
            else:
                storage = tensor.untyped_storage()
                self._checksums[weakref.ref(storage)] = names[id(tensor)], memory.checksum_of(storage)

    def _copy(self, storage: torch.UntypedStorage) -> None:
        if (key := weakref.ref(storage)) in self._guarded and key not in self._copies:
            self._copies[key] = storage, _on_host(storage)

    @_compat.untraced
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in filter(memory.is_dense, operators.facts_of(func).written(args, kwargs or {})):
            self._copy(tensor.untyped_storage())
        return func(*args, **(kwargs or {}))

    def put_back(self) -> None:
        """Every trial runs the same step, so what the first has left alone needs no copy any more."""
        is_first, self._guarded = bool(self._guarded), set()
        checksums, self._checksums = self._checksums, {}
        unseen = [(key(), *known) for key, known in checksums.items() if key not in self._copies]
        for key, (storage, copy) in list(self._copies.items()):
            if not _on_host(storage).startswith(copy):
                memory.bytes_of(storage)[: len(copy)].copy_(torch.frombuffer(bytearray(copy), dtype=torch.uint8))
            elif is_first and len(copy) > memory.SMALL_BYTES:
                del self._copies[key]
        if lost := [name for own, name, known in unseen if own is not None and memory.checksum_of(own) != known]:
            warnings.warn(
                f"a trial step has changed the parameter '{lost[0]}' by its address, which cannot be undone. "
                "Load the weights again afterwards, or make it a buffer.",
                stacklevel=2,
            )


def _on_host(storage: torch.UntypedStorage) -> bytes:
    with _compat.no_dispatch_modes(), _compat.no_function_modes():
        on_host = storage.cpu()
        return (ctypes.c_char * on_host.nbytes()).from_address(on_host.data_ptr()).raw


class Sandbox:
    """Runs `step` any number of times, each from the state that the model was in at the start."""

    def __init__(self, model: nn.Module, step: Step) -> None:
        if not callable(step):
            raise TypeError(f"step must be a function that runs forward and returns the loss, not {step!r}.")
        self._model, self._step = model, step
        self._backups: _Backups | None = None
        self.has_run = False
        self.sources: list[generators.Source] = []

    @contextmanager
    def trial(self) -> Iterator[None]:
        """What happens to the model inside this block is undone. Wrap and unwrap modules outside it."""
        _compat.start_fsdp(self._model)
        walk = Walk(found := _Tensors())
        walk.pushes_back = True
        for value in (self._model, *carried(self._step)):
            walk.describe(value, "the step")
        if walk.lazy is not None:
            raise ValueError(f"'{walk.lazy}' of a lazy module has no shape yet. Run one forward first.")
        self.sources = walk.generators + generators.global_sources(found.devices)
        # FSDP moves its weights between storages, and no forward writes to them.
        is_sharded = any(isinstance(state, ModuleState) and state.sharded for state in walk.states)
        tensors = [tensor for tensor in found.dense if not (is_sharded and memory.is_weight(tensor))]
        if not self.has_run or self._backups is None:
            self._backups = _Backups(tensors, found.names)
        rewind = Rewind({}, is_replay=False)
        with closing(rewind):
            rewind.on_close(generators.write_states, self.sources, generators.read_states(self.sources))
            rewind.on_close(self._backups.put_back)
            rewind.on_close(_put_data_back, [(tensor, tensor.data) for tensor in tensors])
            versioned = [tensor for tensor in tensors if not tensor.is_inference()]
            rewind.on_close(_compat.set_versions, versioned, _compat.versions(versioned))
            for state in walk.states:
                state.lend(rewind)
            with torch.enable_grad(), _compat.parallel_trial(self._model):
                yield
        self.has_run = True

    def forward(self) -> Any:
        if self.has_run or self._backups is None:
            return self._step()
        with self._backups:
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


def _put_data_back(data: list[tuple[Tensor, Tensor]]) -> None:
    for tensor, own in data:
        if not tensor.is_set_to(own):
            tensor.data = own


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
