"""Keeps a change to global state in force for as long as something holds it. `patches.py` has the changes.

Code that needs a change for a known time takes a `Hold`. A wrapped model, and a call that awaits its backward, cannot
know when they end. They share one `Use`, whose holds are released when the last of them is gone.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ckptwrap._compat.compiler import skipped_by_compiler

_lock = threading.RLock()  # the garbage collector can release a hold while this thread takes another


class Change(ExitStack):
    """One application of a patch. Closing it runs the callbacks that undo it."""

    def __init__(self, listeners: dict[int, Any]) -> None:
        super().__init__()
        self._listeners, self.is_in_force = listeners, True

    def listeners(self) -> list[Any]:
        """What the holders have passed to `Patch.hold`, the earliest first."""
        return [*self._listeners.values()] if self.is_in_force else []


class Patch:
    """A change to global state that is made by the first hold, and undone when the last is released.

    `apply` makes the change, and registers its undoing on the `Change` that it is given.
    """

    def __init__(self, apply: Callable[[Change], object]) -> None:
        self._apply = apply
        self._listeners: dict[int, Any] = {}  # by the id of each hold
        self.change: Change | None = None

    def hold(self, listener: Any = None) -> "Hold":
        hold = Hold(self)
        with _lock:
            self._listeners[id(hold)] = listener  # first, so that no finaliser can undo the change in between
            if self.change is None:
                try:
                    self.change = Change(self._listeners)
                    self._apply(self.change)
                except BaseException:
                    hold.release()
                    raise
        return hold

    def _release(self, hold: "Hold") -> None:
        with _lock:
            self._listeners.pop(id(hold), None)
            if not self._listeners and (change := self.change) is not None:
                self.change, change.is_in_force = None, False
                change.close()


class Hold:
    """Keeps a patch in force until `release()`, the end of a `with` block, or its own garbage collection."""

    def __init__(self, patch: Patch) -> None:
        self._patch = patch

    def release(self) -> None:
        self._patch._release(self)

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @skipped_by_compiler
    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():
            self.release()


class Use:
    """The holds that all wrapped models and pending calls share."""

    def __init__(self) -> None:
        self.holds: dict[Patch, Hold] = {}


_use: Callable[[], Use | None] = type(None)


def in_use(patch: Patch | None = None) -> Use:
    """Return the process's one `Use`. `patch` then stays in force until nothing refers to that `Use`."""
    global _use
    if (use := _use()) is None or not (patch is None or patch in use.holds):
        with _lock:
            if (use := _use()) is None:
                _use = weakref.ref(use := Use())
            if patch is not None and patch not in use.holds:
                use.holds[patch] = patch.hold()
    return use


_inherited: Use | None = None


def _after_fork() -> None:
    """Give a child a lock that no other thread holds, and have it keep its parent's `Use` for good.

    A data loader's worker may collect a model that its parent had dropped. Undoing would then free pinned memory and
    read the allocator, which call CUDA, and CUDA fails in a forked child.
    """
    global _lock, _inherited
    _lock, _inherited = threading.RLock(), _use()


if hasattr(os, "register_at_fork"):  # not on Windows
    os.register_at_fork(after_in_child=_after_fork)
