"""Python's and NumPy's global generators.

Asking one for its state costs more than all the rest of a small region, so the memory that holds it is compared first.
"""

import ctypes
import random
from typing import Any

import numpy as np


def _window(instance: object, cls: type) -> Any:
    size = cls.__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(instance) + object.__basicsize__)


_PYTHON: Any = random._inst
_PYTHON_MEMORY = _window(_PYTHON, random.Random.__mro__[1])
_NUMPY: Any = np.random.mtrand._rand
_NUMPY_MEMORY = _window(_NUMPY, type(_NUMPY))
_NUMPY_BITS = _NUMPY._bit_generator
_MERSENNE_MEMORY = (
    (ctypes.c_char * (624 * 4 + 4)).from_address(_NUMPY_BITS.ctypes.state_address)
    if type(_NUMPY_BITS) is np.random.MT19937
    else None
)


def interpreter_fingerprint(known: tuple | None) -> tuple:
    """`known` itself, if Python's and NumPy's global generators have not moved since it was taken."""
    if _MERSENNE_MEMORY is None or _NUMPY._bit_generator is not _NUMPY_BITS:
        return b"", b"", b"", object()  # equal to nothing
    if (
        known is not None
        and known[3] is _PYTHON.gauss_next
        and known[0].startswith(_PYTHON_MEMORY)  # compares without a copy
        and known[1].startswith(_NUMPY_MEMORY)
        and known[2].startswith(_MERSENNE_MEMORY)
    ):
        return known
    return _PYTHON_MEMORY.raw, _NUMPY_MEMORY.raw, _MERSENNE_MEMORY.raw, _PYTHON.gauss_next
