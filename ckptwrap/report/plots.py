"""`plot`: memory over a step, and what less of it costs."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from ckptwrap.planning.plan import Plan
from ckptwrap.planning.profile import Profile
from ckptwrap.planning.sizes import format_bytes

_BEFORE, _AFTER, _BUDGET = "#8a8f98", "#1f6fb2", "#c2452d"
_NAMED_BLOCKS = 24


def plot(plan_or_profile: Plan | Profile, path: str | os.PathLike | None = None) -> Any:
    """Draw a plan or a profile, save it to `path` if given, and return the matplotlib figure. Needs no display.

    A plan shows memory over the step before and after, and peak against time at other budgets. A profile shows
    memory over the step, and what each block saves.
    """
    if not isinstance(plan_or_profile, (Plan, Profile)):
        raise TypeError(f"plot needs a Plan or a Profile, not {type(plan_or_profile).__name__}.")
    try:
        from matplotlib.figure import Figure  # not pyplot, which picks a window system and keeps every figure
    except ImportError as error:
        raise ImportError("plot needs matplotlib. Install it with: pip install 'ckptwrap[plot]'") from error
    figure = Figure(figsize=(11, 4), dpi=120, layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=(3, 2))
    if isinstance(plan_or_profile, Plan):
        _plan(left, right, plan_or_profile)
    else:
        _profile(left, right, plan_or_profile)
    for axes in (left, right):
        axes.spines[["top", "right"]].set_visible(False)
    if path is not None:
        figure.savefig(path)
    return figure


def _unit(largest: float) -> tuple[str, int]:
    name = format_bytes(largest).split()[1]
    return name, 1024 ** ["B", "KiB", "MiB", "GiB", "TiB"].index(name)


def _timeline(axes: Any, curves: list[tuple[str, Sequence[int], str]], budget_bytes: int | None = None) -> None:
    top = max((nbytes for _, curve, _ in curves for nbytes in curve), default=1) or 1
    name, unit = _unit(top)
    for label, curve, colour in curves:
        x, y = np.linspace(0, 100, len(curve)), np.array(curve) / unit
        axes.plot(x, y, color=colour, linewidth=1.3, label=label)
        axes.fill_between(x, y, color=colour, alpha=0.15, linewidth=0)
    if budget_bytes is not None and budget_bytes <= 2 * top:  # a distant one would flatten the curves
        label = f"budget: {format_bytes(budget_bytes)}"
        axes.axhline(budget_bytes / unit, color=_BUDGET, linestyle="--", linewidth=1, label=label)
        top = max(top, budget_bytes)
    axes.set(title="Memory over the step", xlim=(0, 100), ylim=(0, 1.2 * top / unit))
    axes.set(xlabel="forward, then backward (%)", ylabel=f"above weights and gradients ({name})")
    axes.legend(frameon=False, ncols=3, loc="upper center", fontsize="small")


def _plan(left: Any, right: Any, plan: Plan) -> None:
    unwrapped = plan.unwrapped_peak_bytes
    before = "chunked loss alone" if unwrapped is None else f"unwrapped: {format_bytes(unwrapped)}"
    after = f"plan: {format_bytes(plan.peak_bytes)}"
    _timeline(left, [(before, plan.memory_before, _BEFORE), (after, plan.memory_after, _AFTER)], plan.budget_bytes)

    points = sorted(plan.trade_off)
    name, unit = _unit(max(plan.peak_bytes, unwrapped or 0, *(peak for peak, _ in points)))
    if points:
        x, y = [peak / unit for peak, _ in points], [100 * (slowdown - 1) for _, slowdown in points]
        right.plot(x, y, ".-", color=_BEFORE, label="other budgets")
    if unwrapped is not None:
        right.plot(unwrapped / unit, 0, "s", color=_BEFORE, label="unwrapped", clip_on=False)
    right.plot(plan.peak_bytes / unit, 100 * (plan.slowdown - 1), "o", color=_AFTER, label="plan", clip_on=False)
    right.set(title="Memory against time", xlabel=f"peak ({name})", ylabel="predicted added time (%)")
    right.set_xlim(left=0)
    right.set_ylim(0, max(right.get_ylim()[1], 1))
    right.legend(frameon=False, fontsize="small")


def _profile(left: Any, right: Any, profile: Profile) -> None:
    _timeline(left, [(f"peak: {format_bytes(profile.peak_bytes)}", profile.memory, _AFTER)])
    blocks = profile.blocks
    name, unit = _unit(max((block.saved_bytes for block in blocks), default=0))
    right.barh(range(len(blocks)), [block.saved_bytes / unit for block in blocks], color=_AFTER)
    named = range(0, len(blocks), len(blocks) // _NAMED_BLOCKS + 1)
    labels = [blocks[index].name or "(the model)" for index in named]
    right.set_yticks(named, labels, fontsize="small", parse_math=False)
    right.invert_yaxis()
    right.set(title="Saved for backward, unwrapped", xlabel=name)
