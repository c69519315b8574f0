"""What earlier calls of a module or function have shown, so that later ones copy and check only what they must."""

import functools
import math
import warnings
import weakref
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field


@dataclass
class History:
    """What the calls so far have shown of one module or function."""

    audited: set[Hashable] = field(default_factory=set)  # the modes that have had the costly checks of a first call
    written: set[Hashable] = field(default_factory=set)  # the inputs, weights and buffers that forward changes
    writes_after_saving: bool = False  # then a replay cannot stop at its last save
    has_counters: bool = False  # ints on its modules that count replays too
    set_ups: set[Hashable] = field(default_factory=set)  # lasting changes that a forward has made to settings or flags
    logs: set[Hashable] = field(default_factory=set)  # where outside the module lie lists that forward appends to
    warm_saves: set[Hashable] = field(default_factory=set)  # what calls have saved once their TorchScript was warm
    # By whether it was recorded, the number and the bytes of the tensors that the last call could have had checked.
    checked: dict[bool, tuple[int, int]] = field(default_factory=dict)
    rounds_from: float = math.inf  # the first saved tensor that a replay has been seen to round otherwise
    blank_from: float = math.inf  # the first one that may be left blank in part
    # By a call's number of saved tensors, the positions of those that can be checked though they have no gradient.
    written_in_full: dict[int, frozenset[int]] = field(default_factory=dict)
    backwards: int = 0  # how many have reached its calls
    draws: bool | None = None  # from torch's generator; only looked into beside other threads
    shares_generator: bool = False  # another thread has been seen to draw during a call
    warned_of: set[str] = field(default_factory=set)

    def has_seen(self, change: Hashable) -> bool:
        """Whether an earlier forward has made this change too. A new one may be a set-up that happens only once."""
        is_known = change in self.set_ups
        self.set_ups.add(change)
        return is_known

    def warn_once(self, effect: str, cause: str) -> None:
        if cause not in self.warned_of:
            self.warned_of.add(cause)
            warnings.warn(f"{effect}: {cause}.", stacklevel=2)


_known: dict[int, tuple[weakref.ref, History]] = {}


def _forget(key: int, _: weakref.ref, known: dict = _known) -> None:
    known.pop(key, None)


def history_of(owner: object) -> History:
    key = id(owner)
    if (entry := _known.get(key)) is None:
        try:
            entry = _known[key] = weakref.ref(owner, functools.partial(_forget, key)), History()
        except TypeError:  # no weak references: every call is a first call
            return History()
    return entry[1]


def share_warnings(owners: Iterable[object]) -> None:
    """For blocks that are wrapped together, so that a cause common to all gets one warning."""
    warned_of: set[str] = set()
    for owner in owners:
        history_of(owner).warned_of = warned_of
