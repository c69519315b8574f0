"""Gives an object other attributes until a rewind closes, while it keeps its identity."""

import threading
from typing import Any

from ckptwrap.snapshot.nodes import Rewind

# Per object, its own attributes and then those on loan. Replays on several threads end in any order.
_loans: dict[int, list[dict]] = {}
_lock = threading.RLock()
_IMMUTABLE_TYPE = 1 << 8  # among a class's flags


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

# Per class of those objects, its own methods of these names. A subclass with others would show in `type()`.
_ACCESSORS = "__getattribute__", "__setattr__", "__delattr__"
_own_accessors: dict[type, dict[str, Any]] = {}


def lend_to_this_thread(instance: Any, cls: type, attributes: dict, rewind: Rewind) -> None:
    """Other threads go on reading and writing the object's own attributes. This one's go to a stand-in."""
    if cls.__flags__ & _IMMUTABLE_TYPE:
        return lend(instance, attributes, rewind)
    loan: tuple[int, object] = threading.get_ident(), object.__new__(cls)
    object.__setattr__(loan[1], "__dict__", attributes)
    rewind.on_close(_end_redirection, instance, cls, loan)
    with _lock:
        _stand_ins.setdefault(id(instance), []).append(loan)
        if cls not in _own_accessors:
            _own_accessors[cls] = own = {name: vars(cls).get(name) for name in _ACCESSORS}
            for name, method in own.items():
                type.__setattr__(cls, name, _redirected(cls, name, method))


def _end_redirection(instance: object, cls: type, loan: tuple[int, object]) -> None:
    with _lock:
        _stand_ins[id(instance)] = [other for other in _stand_ins.get(id(instance), ()) if other is not loan]
        if not _stand_ins[id(instance)]:
            del _stand_ins[id(instance)]
        if not any(type(loans[0][1]) is cls for loans in _stand_ins.values()):
            for name, method in _own_accessors.get(cls, {}).items():
                if method is not None:
                    type.__setattr__(cls, name, method)
                elif name in vars(cls):
                    type.__delattr__(cls, name)
            _own_accessors.pop(cls, None)


def _redirected(cls: Any, name: str, own: Any) -> Any:
    def method(self: object, *args: Any) -> Any:
        for thread, stand_in in reversed(_stand_ins.get(id(self), ())):
            if thread == threading.get_ident():
                self = stand_in
                break
        return getattr(super(cls, self), name)(*args) if own is None else own(self, *args)

    return method
