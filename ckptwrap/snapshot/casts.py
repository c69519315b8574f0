"""Tells when autocast's cached casts of some weights are stale.

Autocast casts a trained weight once, and uses that cast until its outermost context ends. If the weight changes
meanwhile, forward goes on with the old values, but a cast that is made again for backward has the new values.
"""

import threading
import weakref
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ckptwrap import _compat, devices
from ckptwrap.snapshot import memory, optimizers
from ckptwrap.snapshot.history import History

STALE = "its weights have changed inside one autocast context, which goes on using their old values"


class _Sighting(NamedTuple):
    """A module's weights at one of its calls."""

    history: History  # held, so that no other history gets the same id
    versions: list[int]
    use: _compat.Use  # so that optimizers' steps are followed until the next call
    interval: optimizers.Interval
    backwards: int


class _AutocastCache:
    """One lifetime of autocast's cache, which ends when the cached cast of a small tensor of ours is freed."""

    def __init__(self) -> None:
        self.last_seen: dict[int, _Sighting | None] = {}  # by the id of each module's history; None once stale
        with _compat.no_dispatch_modes(), _compat.no_function_modes():
            self._source = torch.ones(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
            was_enabled = torch.is_autocast_enabled("cpu")
            try:
                torch.set_autocast_enabled("cpu", True)
                with torch.autograd.graph.saved_tensors_hooks(self._watch, _unused):
                    torch.mm(self._source, self._source)
            finally:
                torch.set_autocast_enabled("cpu", was_enabled)

    def _watch(self, cast: Tensor) -> None:
        self.cast = weakref.ref(cast.untyped_storage(), lambda _, seen=self.last_seen: seen.clear())  # type: ignore[misc]


def _unused(_: None) -> Tensor:
    raise AssertionError("this product has no backward")


_thread = threading.local()


def are_stale(history: History, weights: Iterable[Tensor]) -> bool:
    """Whether these weights have changed since their module's first call in the autocast context that is open."""
    if not (_compat.is_any_autocast_enabled() and torch.is_autocast_cache_enabled()):
        return False
    if not devices.of(devices.CPU).has_values:
        return False
    if (cache := getattr(_thread, "cache", None)) is None or cache.cast() is None:
        cache = _thread.cache = _AutocastCache()
    cached = [weight for weight in weights if weight.requires_grad and weight.dtype is torch.float32]
    now = _Sighting(history, _compat.versions(cached), _compat.in_use(), optimizers.now(), history.backwards)
    if (last := cache.last_seen.setdefault(id(history), now)) is None:
        return True
    updated = last.interval.updated_since()
    is_stale = (
        (len(last.versions) == len(now.versions) and last.versions != now.versions)
        or (bool(updated) and any(not updated.isdisjoint(memory.storages_of(weight)) for weight in cached))
        # After a backward inside the context, an update may have gone through `.data`, which torch does not count.
        or (last.backwards != now.backwards and _differs_from_its_cast(cached))
    )
    cache.last_seen[id(history)] = None if is_stale else now
    return is_stale


def _differs_from_its_cast(weights: list[Tensor]) -> bool:
    """Whether the first matrix among these weights differs from its cached cast, which an empty product reveals."""
    matrices = (weight for weight in weights if weight.dim() > 1 and weight.is_leaf and memory.is_dense(weight))
    if (weight := next(matrices, None)) is None or not weight.untyped_storage().nbytes():
        return False
    saved: list[Tensor] = []
    with _compat.no_dispatch_modes(), _compat.no_function_modes():
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.detach()), _unused):
            torch.matmul(weight, weight.new_empty(weight.shape[-1], 0).requires_grad_())
        cast = max(saved, key=Tensor.numel)
        return not torch.equal(cast.reshape(weight.shape), weight.detach().to(cast.dtype))
