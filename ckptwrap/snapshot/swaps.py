"""Gives an object other attributes until a rewind closes, while it keeps its identity."""

import threading
import weakref
from typing import Any

from ckptwrap import _compat
from ckptwrap.snapshot.holders import MISSING, write_entry
from ckptwrap.snapshot.nodes import Rewind

# By each object's id: its own attributes, then those swapped in. Replays on several threads end in any order.
_swapped: dict[int, list[dict]] = {}
_lock = threading.RLock()
_IMMUTABLE_TYPE = 1 << 8  # among a class's flags


def any_in_force() -> bool:
    return bool(_swapped or _stand_ins)


def swap_in(instance: Any, attributes: dict, rewind: Rewind) -> None:
    """Give the object these attributes, for every thread, until `rewind` closes."""
    rewind.on_close(_swap_out, instance, attributes)
    with _lock:
        _swapped.setdefault(id(instance), [instance.__dict__]).append(attributes)
        object.__setattr__(instance, "__dict__", attributes)


def _swap_out(instance: object, attributes: dict) -> None:
    with _lock:
        if (stack := _swapped.get(id(instance))) is not None:
            stack[:] = [swapped for swapped in stack if swapped is not attributes]
            object.__setattr__(instance, "__dict__", stack[-1])
            if len(stack) == 1:
                del _swapped[id(instance)]


def swap_attribute(instance: Any, name: str, value: Any, rewind: Rewind) -> None:
    """Set one attribute until `rewind` closes. Changes to the other attributes stay."""
    own = vars(instance)
    rewind.on_close(write_entry, own, name, own.get(name, MISSING))
    own[name] = value


# By each object's id: the thread and the stand-in of each swap.
_stand_ins: dict[int, list[tuple[int, object]]] = {}
_redirections: "weakref.WeakValueDictionary[type, _compat.Patch]" = weakref.WeakValueDictionary()


def swap_in_for_this_thread(instance: Any, cls: type, attributes: dict, rewind: Rewind) -> None:
    """Give the object these attributes for this thread alone. Other threads go on using the object's own."""
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return swap_in(instance, attributes, rewind)
    swap: tuple[int, object] = threading.get_ident(), object.__new__(cls)
    object.__setattr__(swap[1], "__dict__", attributes)
    holds: list[_compat.Hold] = []
    rewind.on_close(_end_redirection, instance, swap, holds)
    with _lock:
        _stand_ins.setdefault(id(instance), []).append(swap)
        if (patch := _redirections.get(cls)) is None:
            patch = _redirections[cls] = _compat.redirected_attributes(cls, _stand_in_for)
        holds.append(patch.hold())


def _end_redirection(instance: object, swap: tuple[int, object], holds: list[_compat.Hold]) -> None:
    with _lock:
        _stand_ins[id(instance)] = [other for other in _stand_ins.get(id(instance), ()) if other is not swap]
        if not _stand_ins[id(instance)]:
            del _stand_ins[id(instance)]
        for hold in holds:
            hold.release()


def _stand_in_for(instance: object) -> object:
    for thread, stand_in in reversed(_stand_ins.get(id(instance), ())):
        if thread == threading.get_ident():
            return stand_in
    return instance
