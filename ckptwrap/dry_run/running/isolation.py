"""Keeps dry runs apart from the real process: their changes are undone, and tensors that they leave raise."""

import functools
import gc
import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.dry_run.running.memory import DryMemory
from ckptwrap.dry_run.running.namespaces import namespaces_around
from ckptwrap.errors import CheckpointError
from ckptwrap.snapshot import generators, memory, settings, walk

_CACHE: Any = type(functools.cache(print))
_DEEPEST = 4  # containers inside containers that are searched for a dry run's tensors
_HARMLESS = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "layout", "requires_grad")}
_HARMLESS |= {Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.__hash__}


def _refuse() -> NoReturn:
    raise CheckpointError(
        "this tensor was made in a dry run of estimate, and has no values. Something kept it, such as a cache. Clear "
        "that, or build the model anew."
    )


class _WithoutValues(Tensor):
    """The class that a dry run's tensor gets if it outlives the run, so that nothing computes with its zeros."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func not in _HARMLESS:
            _refuse()
        with _compat.no_function_modes():
            return func(*args, **(kwargs or {}))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a dry run's tensor of shape {list(self.shape)}, without values>"


def _address(tensor: Tensor) -> int | None:
    if issubclass(type(tensor), _WithoutValues):
        return None
    with _compat.no_function_modes():
        return _compat.storage_address(tensor) if memory.is_dense(tensor) else None


def _instances(objects: list[Any], cls: type) -> list[Any]:
    """The objects of this class, found by type, since `isinstance` would wake lazy proxies."""
    kinds = {kind for kind in {*map(type, objects)} if issubclass(kind, cls)}
    return [item for item in objects if type(item) in kinds]


class Isolation:
    """The context of all the dry runs behind one answer. Each run reports what it is about to change."""

    def __init__(self, build: Callable[..., Any]) -> None:
        self._build, self._undo = build, ExitStack()
        self._memories: list[DryMemory] = []
        self._copied: set[int] = set()  # the real storages whose contents will be put back
        self._noted: set[int] = set()  # the ids of real tensors whose layout and version will be put back
        self._reached: set[int | None] = set()  # the real storages of weights that were changed by no kernel
        self.left_bytes = 0  # set on exit: bytes of the tensors without values that something still holds

    def __enter__(self) -> "Isolation":
        objects = gc.get_objects()
        tensors = [tensor for tensor in _instances(objects, Tensor) if _address(tensor) is not None]
        self._earlier = {*map(_compat.storage_address, tensors)}
        self._modules = _instances(objects, nn.Module)
        self._namespaces = namespaces_around(self._build, self._modules)
        # Views come out first, since some raise when they are asked whether they are leaves.
        leaves = (tensor for tensor in tensors if _compat.base(tensor) is tensor and tensor.is_leaf)
        weights = [tensor for tensor in leaves if tensor.requires_grad or memory.is_weight(tensor)]
        self._weights = [(weight, weight.requires_grad, weight.grad) for weight in weights]
        sources = generators.global_sources([])
        self._undo.callback(generators.write_states, sources, generators.read_states(sources))
        self._undo.callback(settings.OF_FORWARD.write, settings.OF_FORWARD.read())
        self._undo.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        return self

    def hold(self, patch: _compat.Patch) -> None:
        """Keep a patch in force until the last dry run has ended."""
        self._undo.enter_context(patch.hold())

    def new_memory(self, grain_bytes: int) -> DryMemory:
        self._memories.append(made := DryMemory(grain_bytes, self._earlier, self._memories))
        return made

    def _is_dry(self, address: int | None) -> bool:
        return any(each.has_made(address) for each in self._memories)

    def note_reached(self, weight: Tensor) -> None:
        """Have a real weight's flags and its model put back, although no kernel may come to use it."""
        self._reached.add(_address(weight))

    def before_change(self, tensor: Tensor, *, of_contents: bool) -> None:
        """Note a real tensor's place in memory and its version, and if they are about to be written, its contents."""
        if (address := _address(tensor)) is None or self._is_dry(address):
            return
        with _compat.own_kernels(), _compat.no_function_modes():
            if of_contents and address not in self._copied:
                self._copied.add(address)
                storage = tensor.untyped_storage()
                self._undo.callback(_write, storage, storage.clone())
            if address in self._earlier and id(tensor) not in self._noted and not tensor.is_inference():
                self._noted.add(id(tensor))
                self._undo.callback(_reset, tensor, tensor.data, tensor.requires_grad, _compat.version(tensor))

    def __exit__(self, *_: Any) -> None:
        used = {address for each in self._memories for address in (*each.real_weights, *each.real_data)} | self._copied
        used |= {address for address in self._reached if address is not None}
        self._undo.close()
        for weight, requires_grad, gradient in self._weights:
            if _address(weight) in used or self._holds_dry(weight.grad):
                weight.requires_grad_(requires_grad).grad = gradient
        self._put_namespaces_back(used)
        self._weights, self._modules, self._namespaces = [], [], []
        walk.forget_classes()
        gc.collect()
        if self._copied or any(each.sizes() for each in self._memories):
            self._clear_caches()
            self._disable_leftovers()

    def _holds_dry(self, value: Any, depth: int = _DEEPEST, *, in_models: bool = False) -> bool:
        kind = type(value)
        if issubclass(kind, Tensor):
            address = _address(value)
            return self._is_dry(address) or (address in self._copied and address not in self._earlier)
        if issubclass(kind, nn.Module):
            return in_models and any(map(self._holds_dry, _tensors_of(value)))
        if not depth or not issubclass(kind, (tuple, list, dict)):
            return False
        items = dict.values(value) if issubclass(kind, dict) else value
        return any(self._holds_dry(item, depth - 1, in_models=in_models) for item in items)

    def _put_namespaces_back(self, used: set[int]) -> None:
        """Put back the namespaces that a dry run has reached. Another thread may be at work on the rest."""
        if not (changed := [(each, changes) for each in self._namespaces if (changes := each.changes())]):
            return
        models = (model for model in self._modules if _is_built(model))
        ran = {
            id(part) for own in models if not used.isdisjoint(map(_address, _tensors_of(own))) for part in own.modules()
        }
        for namespace, changes in changed:
            # A model that was added to a list displaces nothing, and was kept on purpose.
            if id(namespace.owner) in ran or any(
                self._holds_dry(value, in_models=not isinstance(holder, list)) for holder, value in changes
            ):
                namespace.put_back()

    def _clear_caches(self) -> None:
        for cache in _instances(gc.get_objects(), _CACHE):
            if self._holds_dry(gc.get_referents(cache), in_models=True):
                cache.cache_clear()

    def _disable_leftovers(self) -> None:
        gc.collect()
        self.left_bytes = sum(each.bytes_without_values() for each in self._memories)
        for tensor in _instances(gc.get_objects(), Tensor):
            address = _address(tensor)
            is_undone = address in self._copied and address not in self._earlier
            if is_undone or any(each.has_made_without_values(address) for each in self._memories):
                tensor.__class__ = _WithoutValues


def _is_built(module: nn.Module) -> bool:
    """Whether the module has its tables, which it lacks if its `__init__` has failed or is yet to run."""
    return "training" in vars(module)


def _tensors_of(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _write(storage: torch.UntypedStorage, copy: torch.UntypedStorage) -> None:
    memory.bytes_of(storage)[: copy.nbytes()].copy_(memory.bytes_of(copy))


def _reset(tensor: Tensor, data: Tensor, requires_grad: bool, version: int) -> None:
    # The tensor joined a dry run's graph.
    if tensor.requires_grad and not requires_grad and _compat.base(tensor) is tensor:
        tensor.detach_()
    tensor.data = data
    _compat.set_versions([tensor], [version])
