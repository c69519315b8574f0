"""Tells whether two samples of a tensor differ by more than rounding explains. In doubt, they count as equal."""

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

# Relative differences that kernels which add in another order stay well below.
_TOLERANCES = {torch.float64: 2**-26, torch.float32: 2**-12, torch.float16: 2**-5, torch.bfloat16: 2**-3}

_LEAST_UNTOUCHED = 0.1
_GROSS = 0.4  # a gross difference, as a share of the norm
_LEAST_DIFFERING_COLUMNS = 2  # for a row to count as different: tokens may lie along the columns
_LEAST_DIFFERING_ROWS = 1 / 3  # a few tokens may have gone to another expert


def tolerance_of(dtypes: set[torch.dtype], device: torch.device) -> float:
    """The tolerance for a call that saved tensors of these dtypes. Any may have been computed from the coarsest."""
    if device.type != "cpu" and torch.float32 in dtypes:
        dtypes = {*dtypes, torch.float16}  # TensorFloat-32 is as coarse
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)


def differ(forward: np.ndarray, replay: np.ndarray, tolerance: float) -> bool:
    """Whether two samples (arrays of runs, rows and columns) differ. A value that is not finite agrees with any."""
    is_known = np.isfinite(forward) & (forward != 0)
    # Rounding leaves many values as they were. So this difference is rounding, maybe in a dtype that was never saved.
    if is_known.any() and (forward == replay)[is_known].mean() >= _LEAST_UNTOUCHED:
        tolerance = max(tolerance, _TOLERANCES[torch.bfloat16])
    allowed = tolerance * np.maximum(np.abs(forward), np.median(np.abs(forward[is_known])) if is_known.any() else 0)
    differs = _differing_columns(forward, replay, allowed) >= _LEAST_DIFFERING_COLUMNS
    if differs.mean() <= _LEAST_DIFFERING_ROWS:
        return False
    agree = _differing_columns(forward[:, :, None], replay[:, None], allowed[:, :, None]) == 0
    # Rows of one column agree by chance more often than wide ones.
    streak = 6 if np.array_equal(forward[..., 0], forward[..., 1], equal_nan=True) else 2
    moved = [_moved_rows(own, own_differs, streak) for own, own_differs in zip(agree, differs)]
    return bool((differs & ~np.array(moved)).mean() > _LEAST_DIFFERING_ROWS)


def differ_grossly(forward: np.ndarray, replay: np.ndarray) -> bool:
    """Whether samples differ even for a tensor downstream of rounding errors. A statistic may be all error."""
    is_known = np.isfinite(forward) & np.isfinite(replay)
    gap, size = (np.linalg.norm(each[is_known]) for each in (np.nan_to_num(forward) - np.nan_to_num(replay), forward))
    is_statistic = np.array_equal(forward[..., 0], forward[..., -1], equal_nan=True)
    return not is_statistic and gap > _GROSS * size and differ(forward, replay, _TOLERANCES[torch.bfloat16])


def _differing_columns(first: np.ndarray, second: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        gaps = np.abs(first - second)
        return (np.isfinite(gaps) & (gaps > allowed)).sum(-1)


def _moved_rows(agree: np.ndarray, differs: np.ndarray, streak: int) -> np.ndarray:
    """Which of forward's rows in one run have only moved along, `streak` or more together.

    `agree` says, for each row of forward and each of the replay, whether they agree.
    """
    has_moved = np.zeros_like(differs)
    for shift in range(streak - len(agree), len(agree) - streak + 1):
        first, along = max(-shift, 0), agree.diagonal(shift)
        for start in np.flatnonzero(sliding_window_view(along, streak).all(1)) + first:
            if differs[start : start + streak].sum() > streak // 2:  # otherwise the rows may just be all alike
                has_moved[start : start + streak] = True
                has_moved[:first] = has_moved[first + len(along) :] = True  # these rows have left the run
    return has_moved
