"""torch's deterministic algorithms, for the length of a block."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils import deterministic

from ckptwrap._compat.binding import private

# The public functions also change a setting of the compiler, or are forbidden after `disable_global_flags`.
_set_deterministic = private("torch._C:_set_deterministic_algorithms")
_set_cudnn_benchmark = private("torch._C:_set_cudnn_benchmark")

_NO_KERNEL = r"(.+?) does not have a deterministic implementation"
_NEEDS_STRICT = r".* defaults to a non-deterministic algorithm"


@contextmanager
def deterministic_algorithms(*, is_strict: bool) -> Iterator[set[str]]:
    """Gives the names of the operators that have run without a deterministic kernel. If strict, those raise instead.

    Attention on CUDA is deterministic only if strict. Since torch 2.11 at the latest, cuBLAS needs no setting for it.
    """
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    benchmarks, fills = torch.backends.cudnn.benchmark, deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    operators: set[str] = set()
    show: Any = warnings.showwarning

    def note(message: Any, *rest: Any, **more: Any) -> None:
        if found := re.match(_NO_KERNEL, str(message)):
            operators.add(found[1])
        else:
            show(message, *rest, **more)

    try:
        _set_deterministic(True, warn_only=not is_strict)
        _set_cudnn_benchmark(False)  # a replay runs on another thread, which would time the kernels anew
        deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # NaNs would all compare equal
        with warnings.catch_warnings():
            warnings.filterwarnings("always", _NO_KERNEL)
            warnings.filterwarnings("ignore", _NEEDS_STRICT)
            warnings.showwarning = note
            yield operators
    finally:
        _set_deterministic(before[0], warn_only=before[1])
        _set_cudnn_benchmark(benchmarks)
        deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
