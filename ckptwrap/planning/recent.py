"""Tables of limited size, so that a process does not grow with ever new batches."""

from collections.abc import Hashable, MutableMapping
from typing import Any


def remember(table: MutableMapping, key: Hashable, value: Any, most: int) -> Any:
    """Store and return `value`, dropping the table's oldest entry if it would have more than `most`."""
    table.pop(key, None)
    if len(table) >= most:
        del table[next(iter(table))]
    table[key] = value
    return value
