"""Gives an object other attributes until a rewind closes, while it keeps its identity."""

import functools
import threading
from typing import Any

from ckptwrap.snapshot.nodes import Rewind

# Per object, its own attributes and then those on loan. Replays on several threads end in any order.
_loans: dict[int, list[dict]] = {}
_lock = threading.RLock()


def any_in_force() -> bool:
    return bool(_loans or _stand_ins)


def lend(instance: Any, attributes: dict, rewind: Rewind) -> None:
    """Every thread sees the loan."""
    rewind.on_close(_take_back, instance, attributes)
    with _lock:
        _loans.setdefault(id(instance), [instance.__dict__]).append(attributes)
        object.__setattr__(instance, "__dict__", attributes)


def _take_back(instance: object, attributes: dict) -> None:
    with _lock:
        if (stack := _loans.get(id(instance))) is not None:
            stack[:] = [lent for lent in stack if lent is not attributes]
            object.__setattr__(instance, "__dict__", stack[-1])
            if len(stack) == 1:
                del _loans[id(instance)]


def lend_attribute(instance: Any, name: str, value: Any, rewind: Rewind) -> None:
    """One attribute only; changes to the others stay."""
    own = vars(instance)
    rewind.on_close(*((own.__setitem__, name, own[name]) if name in own else (own.pop, name, None)))
    own[name] = value


# Per object, the thread and the stand-in of each loan.
_stand_ins: dict[int, list[tuple[int, object]]] = {}


def lend_to_this_thread(instance: Any, cls: type, attributes: dict, rewind: Rewind) -> None:
    """Other threads go on reading and writing the object's own attributes. This one's go to a stand-in."""
    try:
        redirecting = _redirecting(cls)
    except TypeError:  # it allows no subclass
        return lend(instance, attributes, rewind)
    loan: tuple[int, object] = threading.get_ident(), object.__new__(cls)
    object.__setattr__(loan[1], "__dict__", attributes)
    rewind.on_close(_end_redirection, instance, cls, loan)
    with _lock:
        _stand_ins.setdefault(id(instance), []).append(loan)
        object.__setattr__(instance, "__class__", redirecting)


def _end_redirection(instance: object, cls: type, loan: tuple[int, object]) -> None:
    with _lock:
        _stand_ins[id(instance)] = [other for other in _stand_ins.get(id(instance), ()) if other is not loan]
        if not _stand_ins[id(instance)]:
            object.__setattr__(instance, "__class__", cls)
            del _stand_ins[id(instance)]


@functools.lru_cache(maxsize=256)
def _redirecting(cls: type) -> type:
    def redirected(name: str) -> Any:
        def method(self: object, *args: Any) -> Any:
            thread = threading.get_ident()
            own = [stand_in for owner, stand_in in _stand_ins.get(id(self), ()) if owner == thread]
            return getattr(cls, name)(own[-1] if own else self, *args)

        return method

    members = {name: redirected(name) for name in ("__getattribute__", "__setattr__", "__delattr__")}
    return type(cls)(cls.__name__, (cls,), {**members, "__slots__": (), "__module__": cls.__module__})
