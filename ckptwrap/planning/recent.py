"""Tables of limited size, so that a process does not grow with ever new batches."""

from collections.abc import Hashable, MutableMapping
from typing import Any


def remember(table: MutableMapping, key: Hashable, value: Any, most: int) -> Any:
    """Add to a table of limited size, from which the oldest entry goes."""
    table.pop(key, None)
    if len(table) >= most:
        del table[next(iter(table))]
    table[key] = value
    return value
