"""A checkpointed call that is brought back by running its Python forward again.

Forward runs once with grad enabled, under hooks that put a handle in place of each saved tensor, so the autograd
graph is the ordinary one. The first handle that backward opens starts the replay, which fills them all.

Handles let go of their tensors when forward ends, not before. The replay needs that much memory anyway, and a
forward that turns out to have destroyed its own input can then simply keep them.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckptwrap import _compat, contexts
from ckptwrap.engine import boundary, chain, generators, memory, messages
from ckptwrap.engine.blueprint import Build
from ckptwrap.engine.draws import Draws
from ckptwrap.engine.slots import Input
from ckptwrap.engine.world import World
from ckptwrap.errors import CheckpointError


class Options(NamedTuple):
    tier: str | None = None
    chain: int = 0  # the longest run of calls that this one may end; see `chain`
    copy_inputs: bool = False  # for a caller that changes them in place afterwards
    early_stop: bool = True
    around_forward: Any = None  # context managers
    around_replay: Any = None
    report_bytes: Callable[[int], None] | None = None  # told how much memory the call has let go of


class _Stop(Exception):
    """The replay has everything that backward needs."""


class _Handle:
    __slots__ = ("__weakref__", "index", "is_weight", "opened_in", "region", "stale", "tensor", "version")

    def __init__(self, region: "Region", index: int, tensor: Tensor) -> None:
        self.region, self.index = region, index
        self.version, base = _compat.version_and_base(tensor)
        self.is_weight = is_weight = type(base) is nn.Parameter
        # Detached: an output held by its own node is a cycle that the collector cannot see.
        self.tensor: Tensor | None = tensor if is_weight else tensor.detach()
        self.stale = False
        self.opened_in: int | None = None


@_compat.untraced
def _open(handle: _Handle) -> Tensor:
    return handle.region.open(handle)


def _signature(tensor: Tensor) -> tuple:
    return tensor.dtype, None if tensor.is_nested else tensor.shape, tensor.device


class Region:
    def __init__(self, name: str, options: Options, on_release: Callable[[], None] | None = None) -> None:
        self._name, self._options = name, options
        self._on_release = on_release  # called at the first replay, or as soon as none will come
        self._handles: list[weakref.ref[_Handle]] = []
        self._signatures: list[tuple] = []
        self._checksums: dict[int, int | None] = {}
        self._world: World | None = None
        self._dropped = False
        self._inputs: list[Input] = []
        self._holder: boundary.Saved | boundary.Resident | boundary.Offloaded | None = None
        self._draws: Draws | None = None
        self._stopped_early = False
        self._last_scratch = -1
        self.link: chain.Link | None = None

    def run(self, function: Callable, args: tuple, kwargs: dict[str, Any], module: nn.Module | None = None) -> Any:
        options = self._options
        resident = options.tier is None and not options.chain and not _compat.saved_tensor_hooks_active()
        try:
            world = World(function, args, kwargs, module, options.copy_inputs, resident)
            if world.slots.unrepeatable:
                return function(*args, **kwargs)
            return self._forward(world, function, args, kwargs)
        finally:
            if not self._dropped:
                self._world = self._holder = self._draws = self.link = None
            if not (self._dropped and self._handles):
                self._release()

    def _forward(self, world: World, function: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        options, state = self._options, contexts.state
        nested = state.checkpointing  # then the enclosing region takes the inputs over
        chained, tier = (0, None) if nested else (options.chain, options.tier)
        self._world = world
        inputs = world.take_inputs()
        if chained:
            self.link = chain.find_link(inputs, (*args, *kwargs.values()), chained)
        self._inputs = list(inputs)
        if tier is None:
            self._holder = (boundary.Resident if world.slots.resident else boundary.Saved)(list(inputs.values()))
        if not state.recomputing and generators.contended(next(iter(world.slots.devices), None)):
            self._draws = Draws(self._name)

        state.checkpointing = True
        try:
            world.note_surroundings(torch_generators=self._draws is None)
            result = _call_in(self._save, _open, (self._draws, options.around_forward), function, args, kwargs)
        finally:
            state.checkpointing = nested

        if world.settle():
            before = self._held_storages() if options.report_bytes else []
            self._drop(world)
            if options.report_bytes:
                options.report_bytes(sum(size for storage, size in before if storage() is None))
            if tier is not None and self._handles:
                self._holder = boundary.Offloaded(list(inputs.values()), tier)
            if chained and self._holder is not None:
                chain.offer(self, result, world)
        return result

    @_compat.untraced
    def _save(self, tensor: Tensor) -> _Handle:
        assert self._world is not None
        index = len(self._handles)
        handle = _Handle(self, index, tensor)
        self._handles.append(weakref.ref(handle))
        self._signatures.append(signature := _signature(tensor))
        if not (handle.is_weight or tensor.requires_grad):  # scratch, which its operator may fill after saving it
            self._last_scratch = index
            if (key := (index, signature[0])) not in self._world.habits.audited:
                self._world.habits.audited.add(key)
                if not memory.is_weight(tensor):
                    self._checksums[index] = memory.checksum(tensor)
        if self._world.slots.first_call and self._world.slots.has_displaced_weights(tensor):
            self._world.habits.fills_after_saving = True  # an early stop would skip the line that puts them back
        return handle

    def _held_storages(self) -> list[tuple[weakref.ref, int]]:
        tensors = [handle.tensor for reference in self._handles if (handle := reference()) is not None]
        parts = memory.dense_tensors([_compat.inner_tensors(tensor) for tensor in tensors if tensor is not None])
        storages = {id(storage): storage for storage in (part.untyped_storage() for part in parts)}
        return [(weakref.ref(storage), storage.nbytes()) for storage in storages.values()]

    def _drop(self, world: World) -> None:
        for reference in self._handles:
            if (handle := reference()) is not None and (tensor := handle.tensor) is not None:
                handle.stale = _compat.version(tensor) != handle.version
                if handle.index in self._checksums and self._checksums[handle.index] != memory.checksum(tensor):
                    world.habits.fills_after_saving |= not handle.stale
                handle.tensor = None
        self._dropped = True

    def _release(self) -> None:
        callback, self._on_release = self._on_release, None
        if callback is not None:
            callback()

    def open(self, handle: _Handle) -> Tensor:
        if self._dropped and (
            (handle.index == self._last_scratch and self._left_unfilled(handle)) or handle.tensor is None
        ):
            handle.opened_in = None
            chain.replay(self)
        tensor = handle.tensor
        assert tensor is not None
        if handle.stale or _compat.version(tensor) != handle.version:
            raise messages.saved_tensor_changed(self._name)
        if self._dropped:
            if (backward := _compat.backward_id()) == -1:
                self._forget()
            # Else the handle dies with its node. That is after the sum for a bias, which on a GPU takes much scratch.
            elif _compat.backward_retains_graph() or (not tensor.is_cpu and _compat.node_unpacks_once()):
                handle.tensor, handle.opened_in = None, backward
        return tensor

    def _left_unfilled(self, handle: _Handle) -> bool:
        """RReLU saves its noise before drawing it. The audit of a first call finds that, unless it is on a new path."""
        assert self._world is not None
        if handle.index < len(self._handles) - 2 or self._world.habits.fills_after_saving:
            return False
        node = _compat.current_node()
        if node is None or not node.name().startswith("Rrelu"):
            return False
        self._world.habits.fills_after_saving = True
        return self._stopped_early

    def replay(self, linked: Tensor | None, *, to_the_end: bool) -> Any:
        """Fill the handles. `linked` is the input that the previous call of a chain has just recomputed."""
        world = self._world
        assert world is not None and self._holder is not None
        if (what := world.first_change()) is not None:
            raise messages.changed_before_backward(self._name, what)
        inputs = dict(zip(self._inputs, self._holder.get()))
        if self.link is not None and linked is not None:
            inputs[self.link.slot] = linked
        self._stopped_early = self._options.early_stop and not (to_the_end or world.habits.fills_after_saving)
        try:
            with Build(inputs, is_replay=True) as build:
                result = self._run_again(world.enter(build), build.originals)
        except BaseException:
            self._forget()
            raise
        if _compat.backward_id() != -1:  # what this backward does not use must not outlast it
            _compat.after_backward(functools.partial(_forget, weakref.ref(self)))
        self._release()
        return result

    @_compat.untraced
    def _run_again(self, call: Callable[[], Any], originals: dict[int, Tensor]) -> Any:
        """The replay's own graph will hold `fill`, so `fill` must not lead to a tensor that may join that graph."""
        count, expected, backward = 0, len(self._handles), _compat.backward_id()
        failure: CheckpointError | None = None

        def fill(tensor: Tensor) -> Tensor:
            nonlocal count, failure
            if failure is not None or (count == expected and self._stopped_early):
                raise _Stop  # again, since forward has swallowed it
            found = _signature(tensor)
            if count == expected or found != self._signatures[count]:
                failure = messages.replay_differs(self._name, count, self._signatures[count : count + 1], found)
                raise _Stop
            if (handle := self._handles[count]()) is None or not handle.is_weight:
                tensor = tensor.detach()
            if handle is not None and handle.opened_in != backward:
                handle.tensor = memory.on_original(tensor, originals) if originals else tensor
                handle.version = _compat.version(handle.tensor)
            count += 1
            if count == expected and self._stopped_early:
                raise _Stop
            return tensor

        draws = None if self._draws is None else self._draws.rewind()
        result = None
        try:
            result = _call_in(fill, _itself, (draws, self._options.around_replay), call, (), {})
        except Exception as error:  # TorchScript turns _Stop into another type
            if failure is None and not (count == expected and self._stopped_early):
                if isinstance(error, (CheckpointError, torch.OutOfMemoryError)):
                    raise
                raise messages.replay_failed(self._name, error) from error
        if failure is None and count < expected:
            failure = messages.replay_differs(self._name, count, self._signatures[count : count + 1], None)
        if failure is not None:
            raise failure
        return result

    def _forget(self) -> None:
        for reference in self._handles:
            if (handle := reference()) is not None:
                handle.tensor = None


def _call_in(pack: Callable, unpack: Callable, around: tuple, function: Callable, args: tuple, kwargs: dict) -> Any:
    _compat.push_saved_tensor_hooks(pack, unpack)
    try:
        if around == (None, None):
            return function(*args, **kwargs)
        with around[0] or contextlib.nullcontext(), around[1] or contextlib.nullcontext():
            return function(*args, **kwargs)
    finally:
        _compat.pop_saved_tensor_hooks()


@_compat.untraced
def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _forget(reference: "weakref.ref[Region]") -> None:
    if (region := reference()) is not None:
        region._forget()
