"""Gives an object other attributes until a rewind closes, while it keeps its identity."""

import threading
from typing import Any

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

# By class: its own methods of these names, which are replaced. Using a subclass would show in `type()`.
_ACCESSORS = "__getattribute__", "__setattr__", "__delattr__"
_own_accessors: dict[type, dict[str, Any]] = {}


def swap_in_for_this_thread(instance: Any, cls: type, attributes: dict, rewind: Rewind) -> None:
    """Give the object these attributes for this thread alone. Other threads go on using the object's own."""
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return swap_in(instance, attributes, rewind)
    swap: tuple[int, object] = threading.get_ident(), object.__new__(cls)
    object.__setattr__(swap[1], "__dict__", attributes)
    rewind.on_close(_end_redirection, instance, cls, swap)
    with _lock:
        _stand_ins.setdefault(id(instance), []).append(swap)
        if cls not in _own_accessors:
            _own_accessors[cls] = own = {name: vars(cls).get(name) for name in _ACCESSORS}
            for name, method in own.items():
                type.__setattr__(cls, name, _redirected(cls, name, method))


def _end_redirection(instance: object, cls: type, swap: tuple[int, object]) -> None:
    with _lock:
        _stand_ins[id(instance)] = [other for other in _stand_ins.get(id(instance), ()) if other is not swap]
        if not _stand_ins[id(instance)]:
            del _stand_ins[id(instance)]
        if not any(type(swaps[0][1]) is cls for swaps in _stand_ins.values()):
            for name, method in _own_accessors.get(cls, {}).items():
                write_entry(cls, name, MISSING if method is None else method)
            _own_accessors.pop(cls, None)


def _redirected(cls: Any, name: str, own: Any) -> Any:
    def method(self: object, *args: Any) -> Any:
        for thread, stand_in in reversed(_stand_ins.get(id(self), ())):
            if thread == threading.get_ident():
                self = stand_in
                break
        return getattr(super(cls, self), name)(*args) if own is None else own(self, *args)

    return method
