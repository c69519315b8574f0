"""Two ways of racing rival steps. A rival comes from a function that returns figures and a step."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from statistics import median
from typing import Any

import psutil
import torch

from benchmarks import yardstick

Prepared = tuple[dict, yardstick.Step]
Prepare = Callable[[], Prepared]

SLICE_SECONDS = 0.05


def seconds(steps: dict[str, yardstick.Step], rounds: int, device: str) -> dict[str, float]:
    """The best of `rounds` + 1 interleaved steps."""
    if device == "cpu":
        return yardstick.seconds(steps, rounds)
    return yardstick.seconds({name: functools.partial(_synchronised, step) for name, step in steps.items()}, rounds)


def _synchronised(step: yardstick.Step) -> torch.Tensor:
    """Runs the whole step and waits for the GPU, leaving the yardstick an empty backward."""
    step().backward()
    torch.cuda.synchronize()
    return torch.zeros((), device="cpu", requires_grad=True)


class ByStep:
    """Rivals take turns a whole step at a time, and each one's best counts. This is the yardstick's timing."""

    def __init__(self, prepare: Prepare) -> None:
        self.figures, self._step = prepare()

    def close(self) -> None:
        del self._step

    @staticmethod
    def race(rivals: Sequence["ByStep"], rounds: int, device: str) -> tuple[float, list[float]]:
        """The first rival's seconds, and each one's over that."""
        best = seconds({str(index): rival._step for index, rival in enumerate(rivals)}, rounds - 1, device)
        return best["0"], [own / best["0"] for own in best.values()]


class BySlice:
    """Each rival has a process. All start a step together, and take turns a slice of wall time at a time.

    A shared machine's speed drifts within one step. Here every rival meets the same drift, and it cancels.
    """

    def __init__(self, prepare: Prepare) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["benchmarks.rivals", "peft"])
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(prepare, theirs), daemon=True)
        self._child.start()
        theirs.close()
        self._process = psutil.Process(self._child.pid)
        self.figures = _unless_failed(self._pipe.recv())

    def close(self) -> None:
        self._pipe.close()
        self._child.join()

    @staticmethod
    def race(rivals: Sequence["BySlice"], rounds: int, device: str) -> tuple[float, list[float]]:
        """The first rival's seconds, and each one's over that: medians of the rounds."""
        times = [BySlice._round(rivals) for _ in range(rounds)]
        return median(own[0] for own in times), [*map(median, zip(*([t / own[0] for t in own] for own in times)))]

    @staticmethod
    def _round(rivals: Sequence["BySlice"]) -> list[float]:
        spent, waiting = dict.fromkeys(rivals, 0.0), list(rivals)
        try:
            for rival in rivals:
                rival._process.suspend()
                rival._pipe.send(None)
            while waiting:
                rival, start = waiting.pop(0), time.perf_counter()
                rival._process.resume()
                is_done = rival._pipe.poll(SLICE_SECONDS)
                rival._process.suspend()
                spent[rival] += time.perf_counter() - start
                if not is_done:
                    waiting.append(rival)
        finally:
            for rival in rivals:
                rival._process.resume()
        for reply in [rival._pipe.recv() for rival in rivals]:  # all of them, so that the next race starts clean
            _unless_failed(reply)
        return list(spent.values())


def _unless_failed(reply: Any) -> Any:
    if isinstance(reply, Exception):
        raise reply
    return reply


def _serve(prepare: Prepare, pipe: Connection) -> None:
    try:
        figures, step = prepare()
        pipe.send(figures)
        while True:
            pipe.recv()
            step().backward()
            pipe.send(None)
    except EOFError:  # the benchmark has ended
        return
    except Exception as error:
        pipe.send(RuntimeError(f"{type(error).__name__}: {error}"))


TIMINGS = {"steps": ByStep, "slices": BySlice}
