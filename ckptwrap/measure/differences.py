"""Compares what two steps gave: bit for bit, to rounding, or within what steps differ by from run to run."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ckptwrap import _compat

Results = dict[str, Any]  # by a description, whose first word says what sort of thing it is

# With a chunked loss or tiles the order of sums changes. Allowed difference as a share of the norm, by precision.
_TOLERANCE = {torch.float16: 5e-3, torch.bfloat16: 4e-2}
_FULL_PRECISION_TOLERANCE = 1e-5
_ROUNDING = 5e-7  # a few of fp32's last bits, as a share of the largest gradient's norm

_TIMES_THE_NOISE = 4
_FEW_ELEMENTS = 16  # the noise of so few varies more from one step to the next, so they get twice as much or more
_LAST_BITS = 2


@dataclass
class Allowance:
    """How far each of a step's results may lie from the `expected` result. At first, they must be identical."""

    expected: Results
    share: float = 0.0  # the allowed difference, as a share of each result's norm
    slack: float = 0.0  # allowed on top of that share
    is_noisy: bool = False
    _noise: dict[str, float] = field(default_factory=dict)  # the most by which repeated steps have differed, as norms
    _noise_shares: dict[str, float] = field(default_factory=dict)  # for all results of each sort

    def allow_rounding(self, precisions: Iterable[torch.dtype]) -> None:
        self.share = max(_TOLERANCE.get(dtype, _FULL_PRECISION_TOLERANCE) for dtype in precisions)
        # A gradient that cancels to nearly nothing, such as a key's bias, is all rounding.
        norms = [_norm(value) for what, value in self.expected.items() if _sort_of(what) == "gradient"]
        self.slack = max(self.share * 1e-3, _ROUNDING) * max(norms, default=0.0)

    def allow_noise(self, repeated: Results) -> None:
        """Allow for what `repeated`, another run of the step that gave `expected`, differs by."""
        for what in {**self.expected, **repeated}:
            found, expected = repeated.get(what), self.expected.get(what)
            if (how := _mismatch(found, expected)) or (isinstance(expected, Tensor) and not _is_same(found, expected)):
                self._noise[what] = max(self._noise.get(what, 0.0), math.inf if how else _distance(found, expected))
                self.is_noisy = True
        for sort in {*map(_sort_of, self._noise)}:
            noise = math.hypot(*(norm for what, norm in self._noise.items() if _sort_of(what) == sort))
            whole = math.hypot(*(_norm(value) for what, value in self.expected.items() if _sort_of(what) == sort))
            self._noise_shares[sort] = noise / whole if whole else math.inf if noise else 0.0

    @property
    def noise_share(self) -> float:
        """What repeated steps differ by, as a share of the norm, in the sort of result where that is highest."""
        return max(self._noise_shares.values(), default=0.0)

    def first_difference(self, results: Results) -> str | None:
        for what in {**self.expected, **results}:
            found, expected = results.get(what), self.expected.get(what)
            if how := _mismatch(found, expected):
                return f"{what} {how}"
            if isinstance(expected, Tensor) and not (_is_same(found, expected) or self._allows(what, found)):
                return f"{what} differs by up to {float(_gap(found, expected).abs().max()):.3g}"
        return None

    def _allows(self, what: str, found: Any) -> bool:
        expected = self.expected[what]
        norm = _norm(expected)
        allowed = self.share * norm + self.slack
        if self.is_noisy:
            own = self._noise.get(what, 0.0) * (1 + _FEW_ELEMENTS / expected.numel())
            # One tensor may have repeated by chance, so it gets at least the noise of its sort.
            allowed += _TIMES_THE_NOISE * max(own, self._noise_shares.get(_sort_of(what), 0.0) * norm)
            allowed += _LAST_BITS * torch.finfo(expected.dtype).eps * norm if expected.is_floating_point() else 0.0
        return bool(self.share or self.is_noisy) and _distance(found, expected) <= allowed


def are_same(results: Results, expected: Results) -> bool:
    return Allowance(expected).first_difference(results) is None


def _sort_of(what: str) -> str:
    return next(sort for sort in ("gradient", "output", "buffer", "") if what.startswith(sort))


def _mismatch(found: Any, expected: Any) -> str | None:
    """Say how two results differ in anything but a tensor's values, or return None."""
    if (found is None) != (expected is None):
        return "is missing" if found is None else "exists, but does not without it"
    if type(expected) is int and found != expected:
        return f"ends at {found}, not {expected}: a replay counts too. Count in a buffer, or wrap with `keep=()`"
    if not isinstance(expected, Tensor):
        return None if list(_leaves(found)) == list(_leaves(expected)) else "ends in another state"
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    return None


def _leaves(state: Any) -> Iterator[Any]:
    for leaf in _compat.tree_leaves(state):
        yield leaf.tobytes() if isinstance(leaf, np.ndarray) else leaf


def _is_same(found: Any, expected: Tensor) -> bool:
    return torch.equal(*(tensor.contiguous().view(-1).view(torch.uint8) for tensor in (found, expected)))


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64)


def _gap(found: Any, expected: Tensor) -> Tensor:
    """Return the difference, with zeros where both have the same infinity or NaN, as in a mask."""
    found, expected = _wide(found), _wide(expected)
    return (found - expected).masked_fill_((found == expected) | (found.isnan() & expected.isnan()), 0)


def _distance(found: Any, expected: Any) -> float:
    return float(torch.linalg.vector_norm(_gap(found, expected)).nan_to_num(math.inf, math.inf))


def _norm(value: Any) -> float:
    """Return the norm of a tensor's finite elements, or 0 for any other value."""
    return float(torch.linalg.vector_norm(_wide(value).nan_to_num(0, 0, 0))) if isinstance(value, Tensor) else 0.0
