"""One workload's rows. Each peer races `fit` at that peer's peak, and the unwrapped step."""

import argparse
import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import ckptwrap
from benchmarks import yardstick
from benchmarks.peers import HALF, THREE_QUARTERS
from benchmarks.rivals import Bench
from benchmarks.timing import TIMINGS, Prepared
from benchmarks.workloads import Workload

CONTROL = "unwrapped, a second copy"  # how far its time is from the first's shows the noise
COMPILE_BUDGETS = (1.0, 0.5, 0.2)


def _measured(workload: Workload, *, flops: bool = True) -> Prepared:
    figures = {"peak_bytes": yardstick.peak_bytes(workload.model, workload.step)}
    return figures | ({"flops": yardstick.flops(workload.step)} if flops else {}), workload.step


def _peer(bench: Bench, name: str) -> Prepared:
    workload = bench.peer(name)
    if bench.device != "cpu":  # a first step allocates workspaces for good
        workload.step().backward()
    return _measured(workload)


def _compiled(bench: Bench, share: float, backend: str) -> Prepared:
    return _measured(bench.compiled(share, backend), flops=False)  # a counter makes the compiler step aside


def _fitted(bench: Bench, budget: int, minimize: str) -> Prepared:
    workload, start = bench.fresh(), time.perf_counter()
    plan = ckptwrap.fit(workload.model, workload.step, budget, minimize=minimize, progress=False)
    planning = {"planning_seconds": time.perf_counter() - start, "predicted": plan.slowdown}
    figures, step = _measured(workload)
    return figures | planning, step


class Comparison:
    def __init__(self, bench: Bench, options: argparse.Namespace) -> None:
        self._bench, self._options, self._timing = bench, options, TIMINGS[options.timing]
        self._rows: list[dict] = []
        self.failures: list[str] = []  # races that could not be run, as when `fit` cannot reach a peer's peak

    def rows(self) -> list[dict]:
        """`against` names the row that is a row's unwrapped baseline."""
        with contextlib.closing(self._enter("unwrapped", "torch", _peer, "unwrapped")) as unwrapped:
            for name in (CONTROL, *self._options.peers):
                with contextlib.ExitStack() as stack:
                    try:
                        self._race(name, self._field(name, unwrapped, stack))
                    except RuntimeError as error:  # a BudgetError is one
                        self.failures.append(f"{self._bench.name}, at {name}: {str(error).splitlines()[0]}")
        return self._rows

    def _enter(self, name: str, family: str, prepare: Callable[..., Prepared], *args: Any, **more: str) -> Any:
        rival = self._timing(functools.partial(prepare, self._bench, *args))
        rival.figures |= {"workload": self._bench.name, "depth": self._bench.depth, "name": name, "family": family}
        rival.figures |= {"against": "unwrapped"} | more
        self._rows.append(rival.figures)
        return rival

    def _field(self, name: str, unwrapped: Any, stack: contextlib.ExitStack) -> list:
        """The rivals of one race, with their baseline first."""

        def enter(*args: Any, **more: str) -> Any:
            return stack.enter_context(contextlib.closing(self._enter(*args, **more)))

        options = self._options
        if name == "torch.compile":
            shares = COMPILE_BUDGETS[: 2 if options.quick else None]
            return [enter(f"{name} {s}", name, _compiled, s, options.backend, against=f"{name} 1.0") for s in shares]
        if name in (CONTROL, "fairscale"):
            return [unwrapped, enter(name, name, _peer, "unwrapped" if name == CONTROL else name)]
        field = [unwrapped, peer := enter(name, "torch", _peer, name)]
        for minimize in options.minimize if name in (HALF, THREE_QUARTERS) else options.minimize[:1]:
            if minimize == "flops" or self._is_timed(name):
                family = f"fit ({minimize})"
                ours = enter(f"{family} at {name}", family, _fitted, peer.figures["peak_bytes"], minimize, peer=name)
                if minimize == "time":
                    field.append(ours)
        return field

    def _is_timed(self, name: str) -> bool:
        return name == CONTROL or self._options.timed is None or name in self._options.timed

    def _race(self, name: str, field: list) -> None:
        if self._options.rounds and self._is_timed(name):
            seconds, slowdowns = self._timing.race(field, self._options.rounds, self._bench.device)
            field[0].figures["seconds"] = seconds
            for rival, slowdown in zip(field, slowdowns):
                rival.figures["slowdown"] = slowdown
