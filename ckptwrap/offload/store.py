"""The scheduler: when copies start, and when their sources are dropped.

Each `put` makes a group. Tickets own everything, and the store only has weak references, so there is no
"current step" to end: what a graph holds dies with it.
"""

import functools
import itertools
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ckptwrap import devices
from ckptwrap._compat import after_collective, flatten_subclass, is_wrapper_subclass, version
from ckptwrap.errors import OffloadError
from ckptwrap.offload.layout import View, spans_of
from ckptwrap.offload.piece import Claim, Piece
from ckptwrap.offload.tiers import would_move


class _Reader:
    """Reads one plain tensor from the piece that `put` assigns to it."""

    piece: Piece
    claim: Claim | None

    def __init__(self, tensor: Tensor) -> None:
        self.view = View.of(tensor)

    def __call__(self) -> Tensor:
        tensor = self.piece.read(self.view)
        self.claim = None
        return tensor


class _Group:
    """The pieces of one `put`, which are fetched together."""

    def __init__(self, number: int, pieces: list[Piece]) -> None:
        self.number, self.opened = number, False
        self._pieces = [weakref.ref(piece) for piece in dict.fromkeys(pieces)]

    def pieces(self) -> list[Piece]:
        return [piece for ref in self._pieces if (piece := ref()) is not None]


class _Store:
    """The process's offloaded groups, in the order in which they left."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._numbers = itertools.count()
        self._groups: weakref.WeakValueDictionary[int, _Group] = weakref.WeakValueDictionary()
        self._shared: weakref.WeakValueDictionary[tuple[Any, ...], Piece] = weakref.WeakValueDictionary()
        self._unsettled: weakref.ref[_Group] | None = None

    def add(self, leaves: list[tuple[Tensor, _Reader]], tier: str) -> _Group:
        """Start the copies out, in the order given, and settle the group before."""
        by_storage = defaultdict(list)
        for tensor, reader in leaves:
            by_storage[tensor.untyped_storage()].append((version(tensor), reader))
        for storage, members in by_storage.items():
            device = devices.of(storage.device)
            versions = frozenset(seen for seen, _ in members)
            spans = spans_of([reader.view for _, reader in members])
            for _, reader in members:
                key = id(storage), versions, spans[reader.view], tier
                piece = self._shared.get(key)
                if piece is None or piece.source() is not storage:  # An id is reused once its storage is gone.
                    piece = self._shared[key] = Piece(storage, spans[reader.view], device, tier)
                reader.piece, reader.claim = piece, piece.claim()
        group = _Group(next(self._numbers), [reader.piece for _, reader in leaves])
        if leaves:
            self._groups[group.number] = group
        self._settle()
        self._unsettled = weakref.ref(group)
        return group

    def open(self, group: _Group) -> None:
        """Backward has reached `group`: fetch the rest of it, and the group that is probably next."""
        newest = self._unsettled() if self._unsettled else None
        if newest is not None and newest.opened:
            self._settle()  # Backward has moved on from it, and no `put` may come to drop its sources.
        group.opened = True
        previous = self._groups.get(max((number for number in self._groups if number < group.number), default=-1))
        ahead = [] if previous is None or previous.opened else previous.pieces()
        for piece in group.pieces() + ahead:
            piece.prefetch()

    def abandon(self, group: _Group) -> None:
        """Forget a group whose failure has been raised, so that it does not fail the next step too."""
        if self._unsettled is not None and self._unsettled() is group:
            self._unsettled = None

    def _settle(self) -> None:
        group = self._unsettled() if self._unsettled else None
        self._unsettled = None  # So a failure is raised once, and not again in the steps that follow.
        for piece in group.pieces() if group else []:
            piece.settle()


class Ticket:
    """Stands for one tensor given to `put`. Dropping it frees what it holds, on the device and on the tier."""

    def __init__(self, read: Callable[[], Tensor], group: _Group) -> None:
        self._read, self._group = read, group

    def get(self) -> Tensor:
        """The tensor, ready for use on the current stream. Any thread may ask, any number of times.

        If the original's memory is still alive, the result is a view of it: the caller checks for in-place changes.
        """
        with _store.lock:
            if not self._group.opened:
                _store.open(self._group)
            try:
                return self._read()
            except OffloadError:
                _store.abandon(self._group)
                raise


def put(tensors: Sequence[Tensor], tier: str) -> list[Ticket]:
    """Start moving one region's detached tensors to `tier`, and finish moving the region before it.

    List them in the order that backward reads them. Those that `would_move` refuses are simply held.
    """
    leaves: list[tuple[Tensor, _Reader]] = []
    reads = [_take_apart(tensor, tier, leaves) for tensor in tensors]
    with _store.lock:
        group = _store.add(leaves, tier)
    return [Ticket(read, group) for read in reads]


def _take_apart(value: Any, tier: str, leaves: list[tuple[Tensor, _Reader]]) -> Callable[[], Any]:
    """Add the plain tensors in `value` that move to `leaves`, and return a function that brings `value` back."""
    if not isinstance(value, Tensor) or not would_move(value, tier):
        return lambda: value
    tensor = after_collective(value)
    if is_wrapper_subclass(tensor):
        parts, assemble = flatten_subclass(tensor)
        reads = {name: _take_apart(part, tier, leaves) for name, part in parts.items()}
        return lambda: assemble({name: read() for name, read in reads.items()})
    if not devices.of(tensor.device).is_addressable:
        view = View.of(tensor)
        stored = tensor[tuple(slice(size) for size in view.stored().shape)]
        return functools.partial(_to_device, _take_apart(stored.to("cpu"), tier, leaves), tensor.device, view)
    leaves.append((tensor, _Reader(tensor)))
    return leaves[-1][1]


def _to_device(read: Callable[[], Tensor], device: torch.device, view: View) -> Tensor:
    tensor = read().to(device)
    if tensor.stride() != view.strides:  # `to` closes gaps.
        tensor = torch.empty_strided(tensor.shape, view.strides, dtype=view.dtype, device=device).copy_(tensor)
    return tensor if tensor.shape == view.shape else tensor.expand(view.shape)


def lock() -> AbstractContextManager[Any]:
    """The lock to hold while taking room on a tier."""
    return _store.lock


_store = _Store()

if hasattr(os, "register_at_fork"):
    # A child must not wait for its parent's copies, nor for a lock that another thread held.
    os.register_at_fork(after_in_child=_store.__init__)  # type: ignore[misc]
