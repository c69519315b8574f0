"""Switches on torch's deterministic algorithms for a block, and notes the operators that have none."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptwrap._compat.patches import deterministic_kernels

_NO_KERNEL = r"(.+?) does not have a deterministic implementation"
_NEEDS_STRICT = r".* defaults to a non-deterministic algorithm"


@contextmanager
def deterministic_algorithms(*, is_strict: bool) -> Iterator[set[str]]:
    """Yield a set that collects the operators that ran without a deterministic kernel. If strict, they raise.

    Attention on CUDA is deterministic only if strict. Since torch 2.11 at the latest, cuBLAS needs no extra setting.
    """
    operators: set[str] = set()
    show: Any = warnings.showwarning

    def note(message: Any, *rest: Any, **more: Any) -> None:
        if found := re.match(_NO_KERNEL, str(message)):
            operators.add(found[1])
        else:
            show(message, *rest, **more)

    with deterministic_kernels(is_strict=is_strict).hold(), warnings.catch_warnings():
        warnings.filterwarnings("always", _NO_KERNEL)
        warnings.filterwarnings("ignore", _NEEDS_STRICT)
        warnings.showwarning = note
        yield operators
