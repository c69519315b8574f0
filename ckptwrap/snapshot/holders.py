"""Reads and writes, in place and in one way, the things that hold values: containers, closure cells and classes."""

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

MISSING: Any = object()  # the value of an entry that is not there
SEQUENCES = (list, set, collections.deque)


def read_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def entries_of(holder: Any) -> dict[Any, Any]:
    """A dict's or class's entries by key, a sequence's by position, and a cell's value under None."""
    if isinstance(holder, types.CellType):
        return {} if (value := read_cell(holder)) is MISSING else {None: value}
    if isinstance(holder, (*SEQUENCES, bytearray)):
        return dict(enumerate([*holder]))
    return dict(vars(holder) if isinstance(holder, type) else dict.items(holder))  # a lazy mapping stays asleep


def write_entry(holder: Any, key: Any, value: Any) -> None:
    """Set one entry of a dict, class or cell. The value MISSING removes the entry."""
    if isinstance(holder, types.CellType):
        if value is MISSING:
            del holder.cell_contents
        else:
            holder.cell_contents = value
    elif isinstance(holder, type):
        if value is not MISSING:
            type.__setattr__(holder, key, value)
        elif key in vars(holder):
            type.__delattr__(holder, key)
    elif value is not MISSING:
        holder[key] = value
    elif key in holder:
        del holder[key]


def restore(holder: Any, entries: dict[Any, Any]) -> None:
    """Give a holder the entries that `entries_of` returned earlier. Entries that are unchanged are not touched."""
    if isinstance(holder, (*SEQUENCES, bytearray)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(entries.values())
        return
    present = entries_of(holder)
    for key, value in (dict.fromkeys(present, MISSING) | entries).items():
        if present.get(key, MISSING) is not value:
            write_entry(holder, key, value)


def blank_maker(container: Any, base: Any) -> Callable[[], Any]:
    """A function that makes an empty container of the same class, past the constructor of a subclass of `base`."""
    setup: tuple = ((), container.maxlen) if base is collections.deque else ()
    if base is collections.defaultdict:
        setup = (container.default_factory,)
    return functools.partial(_blank, type(container), base, setup)


def _blank(cls: type, base: Any, setup: tuple) -> Any:
    base.__init__(made := base.__new__(cls), *setup)
    return made
