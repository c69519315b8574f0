"""Tells which weights an optimizer has updated. Fused and 8-bit optimizers leave tensors' versions unchanged."""

import weakref
from collections.abc import Callable
from typing import Any

from ckptwrap import _compat
from ckptwrap.snapshot import memory


class Interval:
    """The time up to the next optimizer step. It lives only while a call that began in it awaits its backward."""

    def __init__(self) -> None:
        self._updated: set[weakref.ref] = set()  # the storages written by the step that ended this interval
        self.following: Interval | None = None

    def updated_since(self) -> set[weakref.ref]:
        updated: set[weakref.ref] = set()
        interval = self
        while interval.following is not None:
            updated |= interval._updated
            interval = interval.following
        return updated


_current: Callable[[], Interval | None] = type(None)


def now() -> Interval:
    """The present interval. Steps are followed only while the caller, or its model, holds `_compat.in_use()`."""
    global _current
    _compat.in_use(_STEPS_FOLLOWED)
    if (interval := _current()) is None:
        _current = weakref.ref(interval := Interval())
    return interval


def _end_interval(optimizer: Any) -> None:
    global _current
    if (interval := _current()) is not None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        interval._updated = {storage for weight in weights for storage in memory.storages_of(weight)}
        interval.following = Interval()
        _current = weakref.ref(interval.following)


_STEPS_FOLLOWED = _compat.after_optimizer_steps(_end_interval)
