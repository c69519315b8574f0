"""Tells whether two samples of a tensor differ by more than rounding explains. In doubt, they do not."""

import numpy as np
import torch

# Relative differences that kernels which add in another order stay well below.
_TOLERANCES = {torch.float64: 2**-26, torch.float32: 2**-12, torch.float16: 2**-5, torch.bfloat16: 2**-3}

_LEAST_DIFFERING_COLUMNS = 2  # of a row, for it to differ: tokens may lie along the columns
_LEAST_DIFFERING_ROWS = 1 / 3  # a few tokens may have gone to another expert


def tolerance_of(dtypes: set[torch.dtype], device: torch.device) -> float:
    """For a call that saved tensors of these dtypes, any of which may have been computed from the coarsest."""
    if device.type != "cpu" and torch.float32 in dtypes:
        dtypes = {*dtypes, torch.float16}  # TensorFloat-32 is as coarse
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)


def differ(forward: np.ndarray, replay: np.ndarray, tolerance: float) -> bool:
    """For two arrays of runs, rows and columns. Values that are not finite agree with any."""
    is_known = np.isfinite(forward) & (forward != 0)
    typical = np.median(np.abs(forward[is_known])) if is_known.any() else 0.0
    first, second = forward[:, :, None], replay[:, None]  # each row against each other of its run
    with np.errstate(all="ignore"):
        gaps = np.abs(first - second)
        columns = (np.isfinite(gaps) & (gaps > tolerance * np.maximum(np.abs(first), typical))).sum(-1)
    return sum(map(_differing_rows, columns)) > _LEAST_DIFFERING_ROWS * forward.shape[0] * forward.shape[1]


def _differing_rows(columns: np.ndarray) -> int:
    """Of one run. `columns` has, for each row of forward and each of the replay, how many columns differ."""
    differs = columns.diagonal() >= _LEAST_DIFFERING_COLUMNS
    distances = np.abs(np.subtract.outer(*[np.arange(len(columns))] * 2))
    moved_by = np.where(columns == 0, distances, len(columns)).min(1)[differs]
    moved_by = moved_by[moved_by < len(columns)]
    if len(moved_by) < max(differs.sum() / 4, 1):  # so few are found elsewhere by chance
        return int(differs.sum())
    # When rows move along, as many leave the run.
    return max(int(differs.sum() - len(moved_by) - np.median(moved_by)), 0)
