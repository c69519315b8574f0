"""Chooses one option per stage so that memory stays in budget at every moment, at the least cost.

Backward visits stages in reverse, so whenever stage i is at work, in either direction, exactly the earlier stages are
holding something. A choice is feasible if, for every stage, that sum plus the stage's own peak is within the budget.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_MOST_PARTIAL_PLANS = 1_500_000  # in all; with more, partial plans that hold nearly the same are merged


class Option(NamedTuple):
    """One choice for a stage, which is a block."""

    held_bytes: int  # while later stages are at work; negative if it frees what the baseline counts
    peak_bytes: int  # of the whole step while this stage is at work, less what earlier stages hold
    cost: float
    span: int = 1  # how many stages it decides


Stages = Sequence[Sequence[Option]]


def _least_needs(stages: Stages) -> list[float]:
    """For each stage, the least room in which it and the later ones can run."""
    needs = [-np.inf] * (len(stages) + 1)
    for index in reversed(range(len(stages))):
        needs[index] = min(max(o.peak_bytes, o.held_bytes + needs[index + o.span]) for o in stages[index])
    return needs


def floor(stages: Stages) -> int:
    return int(_least_needs(stages)[0]) if stages else 0


def peak_of(chosen: Sequence[Option]) -> int:
    held = np.cumsum([0, *(option.held_bytes for option in chosen)])
    return max((int(before) + option.peak_bytes for before, option in zip(held, chosen)), default=0)


def solve(stages: Stages, budget_bytes: int, *, rough: bool = False) -> list[tuple[int, int]] | None:
    """The stage and the option's index for each decision, or None if nothing fits."""
    needs = _least_needs(stages)
    if needs[0] > budget_bytes:
        return None
    limit = 64 if rough else min(max(64, _MOST_PARTIAL_PLANS // max(1, sum(map(len, stages)))), 4096)
    # Per stage, the partial plans that reach it: bytes held, cost, and the stage, plan and option they came from.
    arriving: list[list[np.ndarray]] = [[] for _ in range(len(stages) + 1)]
    arriving[0].append(np.zeros((5, 1)))
    fronts = []
    for index in range(len(stages) + 1):
        front = _efficient(np.concatenate(arriving[index] or [np.zeros((5, 0))], axis=1), limit)
        arriving[index] = []
        fronts.append(front)
        for number, option in enumerate(stages[index] if index < len(stages) else ()):
            room = budget_bytes - max(option.peak_bytes, option.held_bytes + needs[index + option.span])
            if count := int(front[0].searchsorted(room, side="right")):
                grown = np.empty((5, count))
                grown[0], grown[1] = front[0, :count] + option.held_bytes, front[1, :count] + option.cost
                grown[2], grown[3], grown[4] = index, np.arange(count), number
                arriving[index + option.span].append(grown)
    chosen, index, position = [], len(stages), -1
    while index:
        index, position, number = (int(value) for value in fronts[index][2:, position])
        chosen.append((index, number))
    return chosen[::-1]


def _efficient(plans: np.ndarray, limit: int) -> np.ndarray:
    """The choices that no other beats in both bytes and cost, from the smallest to the cheapest."""
    if not plans.shape[1]:
        return plans
    order = np.argsort(plans[0], kind="stable")
    cost = plans[1, order]
    plans = plans[:, order[np.concatenate(([True], cost[1:] < np.minimum.accumulate(cost)[:-1]))]]
    held = plans[0]
    if len(held) > limit:  # keep the cheapest of each bucket, and the smallest, which is sure to be feasible
        held = (held - held[0]) * limit // (held[-1] - held[0] + 1)
        held[0] = -1
    return plans[:, np.concatenate((held[:-1] != held[1:], [True]))]
