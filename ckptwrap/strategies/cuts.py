"""Where to cut a sequence of steps into runs. Plain numbers only: cut p lies between steps p - 1 and p."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")


def split_at(steps: Sequence[T], cuts: Iterable[int]) -> list[list[T]]:
    return [list(steps[start:stop]) for start, stop in itertools.pairwise([0, *cuts, len(steps)]) if start < stop]


def split_evenly(steps: Sequence[T], count: int | None = None) -> list[list[T]]:
    """Split n steps into `count` runs, √n by default and at most n. The first runs may be longer by one step."""
    count = min(count or math.isqrt(len(steps)), len(steps))
    if not count:
        return []
    length, longer = divmod(len(steps), count)
    return split_at(steps, (index * length + min(index, longer) for index in range(1, count)))


def crossing(reads: Sequence[Iterable[T]], makes: Sequence[Iterable[T]], results: Iterable[T]) -> list[list[T]]:
    """For each cut from 0 to n, the values that exist before it and are read after it."""
    live: dict[Hashable, T] = {id(value): value for value in results}
    found = [list(live.values())]
    for read, made in zip(reversed(reads), reversed(makes)):
        for value in made:
            live.pop(id(value), None)
        live.update((id(value), value) for value in read)
        found.append(list(live.values()))
    return found[::-1]


def narrow_cuts(widths: Sequence[float]) -> list[int]:
    """The cuts with no narrower one nearby, such as those between residual blocks. `widths` runs from 0 to n."""
    count = len(widths) - 1
    reach = max(2, math.isqrt(count) // 2)
    return [cut for cut in range(1, count) if widths[cut] <= min(widths[max(1, cut - reach) : count][: 2 * reach + 1])]


def sqrt_cuts(widths: Sequence[float]) -> list[int]:
    """Cut about every √n steps, each time at the narrowest place within half a run."""
    count = len(widths) - 1
    runs = split_evenly(range(count))
    reach = math.isqrt(count) // 2
    cuts = set()
    for even in (run[0] for run in runs[1:]):
        near = range(max(1, even - reach), min(count, even + reach + 1))
        cuts.add(min((widths[cut], abs(cut - even), cut) for cut in near)[-1])
    return sorted(cuts)
