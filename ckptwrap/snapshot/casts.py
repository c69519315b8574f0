"""Tells when autocast's cached casts of some weights are stale.

Autocast casts a trained weight once, and uses that cast until its outermost context ends. If the weight changes
meanwhile, forward goes on with the old values, and a cast that is made again for backward has the new ones.
"""

import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from ckptwrap import _compat, contexts
from ckptwrap.snapshot import memory, optimizers
from ckptwrap.snapshot.history import History

STALE = "its weights have changed inside one autocast context, which goes on using their old values"


class _AutocastCache:
    """One lifetime of autocast's cache. No call asks torch about it, so a small tensor's cast is put in and watched."""

    def __init__(self) -> None:
        # By the id of each module's history: its weights' versions at its first call, or None once they have changed.
        self.first_seen: dict[int, tuple[History, list[int], optimizers.Interval] | None] = {}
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
        self.cast = weakref.ref(cast.untyped_storage(), lambda _, seen=self.first_seen: seen.clear())  # type: ignore[misc]


def _unused(_: None) -> Tensor:
    raise AssertionError("this product has no backward")


_thread = threading.local()


def are_stale(history: History, weights: Iterable[Tensor]) -> bool:
    """Whether these weights have changed since their module's first call in the autocast context that is open."""
    if not (_compat.is_any_autocast_enabled() and torch.is_autocast_cache_enabled()):
        return False
    if contexts.state.dry_run is not None:
        return False
    if (cache := getattr(_thread, "cache", None)) is None or cache.cast() is None:
        cache = _thread.cache = _AutocastCache()
    cached = [weight for weight in weights if weight.requires_grad and weight.dtype is torch.float32]
    versions = _compat.versions(cached)
    if (first := cache.first_seen.setdefault(id(history), (history, versions, optimizers.now()))) is None:
        return True
    updated = first[2].updated_since()
    is_stale = (len(first[1]) == len(versions) and first[1] != versions) or (
        bool(updated) and any(not updated.isdisjoint(memory.storages_of(weight)) for weight in cached)
    )
    cache.first_seen[id(history)] = None if is_stale else (history, versions, optimizers.now())
    return is_stale
