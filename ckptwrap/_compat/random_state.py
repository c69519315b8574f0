"""A quick test of whether Python's and NumPy's global generators have moved.

Asking a generator for its state costs more than all the rest of a small region, so the memory that holds the state is
compared instead. That rests on their layout, which is checked on first use. If it is not as expected, every test says
"moved".
"""

import ctypes
import functools
import platform
import random
from typing import Any

import numpy as np

_MERSENNE_BYTES = 624 * 4 + 4  # the generator's words, and its position among them


def _fields_of(instance: object, cls: type) -> Any:
    size = cls.__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(instance) + object.__basicsize__)


class _StateMemory:
    """Views of the memory in which one generator of each kind keeps its state."""

    def __init__(self, python: Any, numpy: Any) -> None:
        self._python, self._numpy, self._bits = python, numpy, numpy._bit_generator
        if type(self._bits) is not np.random.MT19937:
            raise TypeError("NumPy's generator is of another kind")
        self._of_python = _fields_of(python, random.Random.__mro__[1])
        self._of_numpy = _fields_of(numpy, type(numpy))
        self._of_bits = (ctypes.c_char * _MERSENNE_BYTES).from_address(self._bits.ctypes.state_address)

    def fingerprint(self, known: tuple | None) -> tuple:
        if self._numpy._bit_generator is not self._bits:
            return _unique()
        if (
            known is not None
            and known[3] is self._python.gauss_next
            and known[0].startswith(self._of_python)  # compares without a copy
            and known[1].startswith(self._of_numpy)
            and known[2].startswith(self._of_bits)
        ):
            return known
        return self._of_python.raw, self._of_numpy.raw, self._of_bits.raw, self._python.gauss_next


def _unique() -> tuple:
    return b"", b"", b"", object()


def _sees_every_change() -> bool:
    """Whether the fingerprint notices each kind of change, tried on generators of our own.

    A seed changes only the words, and a second normal draw only a cached value.
    """
    python, numpy = random.Random(0), np.random.RandomState(0)
    memory = _StateMemory(python, numpy)
    changes: list[Any] = [lambda: python.seed(1), python.random, python.random, *[lambda: python.gauss(0, 1)] * 2]
    changes += [lambda: numpy.seed(1), numpy.rand, numpy.rand, numpy.randn, numpy.randn]
    for change in changes:
        before = memory.fingerprint(None)
        change()
        if memory.fingerprint(before) is before:
            return False
    return True


@functools.cache
def _global_memory() -> _StateMemory | None:
    try:
        if platform.python_implementation() == "CPython" and _sees_every_change():  # elsewhere `id` is no address
            return _StateMemory(random._inst, np.random.mtrand._rand)
    except (AttributeError, TypeError):
        pass
    return None


def interpreter_fingerprint(known: tuple | None) -> tuple:
    """A fingerprint of Python's and NumPy's global generators. It is `known` itself if they have surely not moved."""
    memory = _global_memory()
    return _unique() if memory is None else memory.fingerprint(known)
