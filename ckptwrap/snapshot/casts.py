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


class _Cache:
    """One lifetime of autocast's cache. No call asks torch about it, so a small tensor's cast is put in and watched."""

    def __init__(self) -> None:
        self.first_seen: dict[int, tuple[History, list[int], optimizers.Interval]] = {}  # by the history's id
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
        self.cast = weakref.ref(cast.untyped_storage())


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
        cache = _thread.cache = _Cache()
    cached = [weight for weight in weights if weight.requires_grad and weight.dtype is torch.float32]
    versions = _compat.versions(cached)
    _, known, interval = cache.first_seen.setdefault(id(history), (history, versions, optimizers.now()))
    if len(known) == len(versions) and known != versions:
        return True
    updated = interval.updated_since()
    return bool(updated) and any(not updated.isdisjoint(memory.storages_of(weight)) for weight in cached)
