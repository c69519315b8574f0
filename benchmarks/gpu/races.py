"""One workload's races. In each, a peer meets the wrapper or `keep` set up alike, and `fit` at the peer's peak."""

import functools
import gc
import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import nn

import ckptwrap
from benchmarks import peers, timing, yardstick
from benchmarks.gpu.rows import OUT_OF_MEMORY, OUT_OF_TIME, UNWRAPPED, Row, note_failure
from benchmarks.gpu.workloads import Original
from benchmarks.workloads import Workload

ALL, OFFLOAD = "all blocks", "host offload"
EXTRAPOLATED = "the unwrapped time is extrapolated from half and all blocks"

Way = Callable[[Sequence[nn.Module]], object]


def _wrap(blocks: Sequence[nn.Module], share: float = 1.0, **options: object) -> None:
    for block in blocks[: round(share * len(blocks))]:
        ckptwrap.checkpoint_wrapper(block, **options)


def _keep_every_other(blocks: Sequence[nn.Module]) -> None:
    for block in blocks:
        products = [path for path, part in block.named_modules() if isinstance(part, (nn.Linear, nn.Conv2d))]
        ckptwrap.checkpoint_wrapper(block, keep=["attention", *products[::2]])


_KINDS = ["matmul", "convolution", "attention"]

# Those that the targets name come first, in case time runs out.
RACES: dict[str, dict[str, Way]] = {
    peers.HALF: {"wrapper": functools.partial(_wrap, share=0.5)},
    ALL: {"wrapper": _wrap, "keep=()": functools.partial(_wrap, keep=())},
    "selective": {"keep": functools.partial(_wrap, keep=_KINDS)},
    OFFLOAD: {"no offload": _wrap, "offload": functools.partial(_wrap, offload_to_cpu=True)},
    peers.THREE_QUARTERS: {"wrapper": functools.partial(_wrap, share=0.75)},
    "selective, every other": {"keep": _keep_every_other},
}


class Races:
    def __init__(self, name: str, original: Original, device: str, rounds: int) -> None:
        self._name, self._original, self._device, self._rounds = name, original, device, rounds
        self._entered: list[tuple[Row, Workload]] = []

    def rows(self, deadline: float) -> Iterator[list[Row]]:
        """Each race's, as soon as it has run. None begins that would pass `deadline`, going by the one before."""
        unwrapped = self._enter(UNWRAPPED, UNWRAPPED, _by(peers.PEERS[UNWRAPPED]))
        baseline, last_seconds = self._entered[:], 0.0
        self._time()
        yield [unwrapped]
        for race in RACES:
            if (start := time.monotonic()) + last_seconds > deadline:
                yield [Row(self._name, race, "", note=OUT_OF_TIME, has_failed=True)]
                continue
            base = Row(self._name, race, UNWRAPPED)
            self._entered = [(base, workload) for _, workload in baseline if race != OFFLOAD]
            rows = self._field(race)
            every = self._enter(race, ALL, _by(peers.whole_blocks)) if race == peers.HALF and not baseline else None
            self._time()
            if every is not None and every.seconds is not None and rows[0].seconds is not None:
                base.seconds, rows[0].note = 2 * rows[0].seconds - every.seconds, EXTRAPOLATED
            _compare(rows, base.seconds)
            last_seconds = time.monotonic() - start
            yield rows

    def _field(self, race: str) -> list[Row]:
        ways = ({"torch": peers.PEERS[race]} if race in peers.PEERS else {}) | RACES[race]
        rows = [self._enter(race, rival, _by(way)) for rival, way in ways.items()]
        if race in peers.PEERS and (budget := rows[0].peak_bytes) is not None:
            rows.append(fitted := self._enter(race, "fit", functools.partial(_fit, budget)))
            for row in rows:
                if row.peak_bytes is not None and row.peak_bytes > budget:
                    row.note, row.has_failed = f"{row.peak_bytes / budget - 1:.2%} over the peer's peak", row is fitted
        if rows[0].note == OUT_OF_MEMORY:  # then there is no peak to stay within
            for row in rows:
                row.has_failed &= row.note != OUT_OF_MEMORY
        return rows

    def _enter(self, race: str, rival: str, prepare: Callable[[Workload, Row], object]) -> Row:
        row, workload = Row(self._name, race, rival), self._original.fresh()
        try:
            prepare(workload, row)
            workload.step().backward()  # a first step allocates workspaces for good, and makes the wrapper's checks
            row.peak_bytes = yardstick.peak_bytes(workload.model, workload.step)
            self._entered.append((row, workload))
        except Exception as error:  # minutes on a GPU are too few to end at the first fault
            note_failure(row, error)
        if row.peak_bytes is None:
            release_memory()
        return row

    def _time(self) -> None:
        steps = {str(index): workload.step for index, (_, workload) in enumerate(self._entered)}
        try:
            for (row, _), seconds in zip(self._entered, timing.seconds(steps, self._rounds - 1, self._device).values()):
                row.seconds = seconds
        except Exception as error:
            for row, _ in self._entered:
                note_failure(row, error)


def _by(way: Way) -> Callable[[Workload, Row], object]:
    return lambda workload, row: way(workload.blocks)


def _fit(budget: int, workload: Workload, row: Row) -> None:
    start = time.perf_counter()
    ckptwrap.fit(workload.model, workload.step, budget, progress=False)
    row.planning_seconds = time.perf_counter() - start


def _compare(rows: list[Row], base: float | None) -> None:
    if (peer := rows[0].seconds) is None:
        return
    for row in rows:
        if row.seconds is not None:
            row.over_peer = row.seconds / peer
            row.added_share = (row.seconds - base) / (peer - base) if base is not None and peer > base else None


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
