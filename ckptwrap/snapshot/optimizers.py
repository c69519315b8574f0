"""Which weights an optimizer has updated since some moment. Fused and 8-bit optimizers leave versions as they were."""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ckptwrap import _compat
from ckptwrap.snapshot import memory


class Interval:
    """The time up to the next optimizer step. It lives only while a call that began in it awaits its backward."""

    def __init__(self) -> None:
        self._updated: set[weakref.ref] = set()  # storages, by the step that ended it
        self.following: Interval | None = None

    def updated_since(self) -> set[weakref.ref]:
        updated: set[weakref.ref] = set()
        interval = self
        while interval.following is not None:
            updated |= interval._updated
            interval = interval.following
        return updated


before_steps: set[Callable[[], None]] = set()  # called before any optimizer steps, once a region has run

_current: "weakref.ref[Interval] | None" = None


def now() -> Interval:
    global _current
    if _current is None:
        register_optimizer_step_pre_hook(_before_step)
        register_optimizer_step_post_hook(_end_interval)
    elif (interval := _current()) is not None:
        return interval
    _current = weakref.ref(interval := Interval())
    return interval


@_compat.never_compiled
def _before_step(*_: object) -> None:
    for callback in [*before_steps]:
        callback()


@_compat.never_compiled
def _end_interval(optimizer: Any, *_: object) -> None:
    global _current
    assert _current is not None
    if (interval := _current()) is not None:
        weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
        interval._updated = {storage for weight in weights for storage in memory.storages_of(weight)}
        interval.following = Interval()
        _current = weakref.ref(interval.following)
