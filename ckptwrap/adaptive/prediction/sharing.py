"""How calls that are in flight together share one budget, as in a preference loss or a pipeline's micro-batches.

All but one of them rest at any moment. So the step's peak is what they all hold at rest, plus the most that one call
rises above that. If one backward runs through several, later calls' weight gradients also wait for the first call's.
"""

from collections.abc import Sequence
from typing import NamedTuple


class Load(NamedTuple):
    """What one call holds while it rests, and how far it rises above that while it runs."""

    resting_bytes: int
    rise_bytes: int


class Room(NamedTuple):
    """The memory that one call may use."""

    peak_bytes: int
    held_bytes: int | None = None  # the most that its blocks may hold at rest, if that is bounded too


class Sharing:
    """What the steps so far have shown of their calls."""

    def __init__(self) -> None:
        self._later: list[Load] = []  # the largest that a second, third, ... call has been, with all blocks replayed
        self.expected_calls = 1
        self.shares_backward = True  # until calls in flight are seen to have one each
        self.shortfall = 1.0  # the factor by which measured steps of several calls have passed their prediction

    def note(self, position: int, floor: Load) -> None:
        """Remember the floor of a call that began with `position` others in flight."""
        if position:
            self._later += [floor] * (position - len(self._later))
            self._later[position - 1] = Load(*map(max, self._later[position - 1], floor))

    def peak(self, loads: Sequence[Load], gradient_bytes: int) -> int:
        total = sum(load.resting_bytes for load in loads) + max(load.rise_bytes for load in loads)
        if len(loads) == 1:
            return total
        waiting = gradient_bytes if self.shares_backward else 0
        return int(self.shortfall * (total + max(waiting - loads[-1].resting_bytes, 0)))

    @property
    def most_earlier_calls(self) -> int:
        return len(self._later)

    def room(self, budget_bytes: int, in_flight: Sequence[Load], floor: Load, gradient_bytes: int) -> Room:
        """Return the room of a call whose load with every block replayed is `floor`.

        That leaves enough for as many calls as have ever followed. The rest is shared with as many as followed last.
        """
        later = [Load(*map(max, load, floor)) for load in self._later[len(in_flight) :]]
        spare = budget_bytes - self.peak([*in_flight, floor, *later], gradient_bytes)
        share = int(spare / self.shortfall) // max(self.expected_calls - len(in_flight), 1)
        return Room(sum(floor) + share, share)
