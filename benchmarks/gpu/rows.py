"""One rival's figures, and a new process to get them from. For Unsloth's sake, this does not import transformers."""

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from unittest import mock

import torch
from torch import nn

from benchmarks import timing, yardstick

UNWRAPPED = "unwrapped"
OUT_OF_MEMORY, OUT_OF_TIME = "out of memory", "not run: out of time"


@dataclass
class Row:
    workload: str
    race: str
    rival: str
    peak_bytes: int | None = None
    seconds: float | None = None
    over_peer: float | None = None  # its seconds over those of the race's first rival
    added_share: float | None = None  # of the time that the first rival adds to the unwrapped step
    planning_seconds: float | None = None
    note: str = ""
    has_failed: bool = False


def note_failure(row: Row, error: Exception) -> None:
    is_memory = isinstance(error, torch.OutOfMemoryError)
    row.note = OUT_OF_MEMORY if is_memory else f"{type(error).__name__}: {error}"
    row.has_failed = not (is_memory and row.rival in (UNWRAPPED, "torch"))


def measure(row: Row, model: nn.Module, step: yardstick.Step, rounds: int, device: str) -> None:
    for _ in range(2):  # the first steps compile, tune kernels and allocate workspaces
        step().backward()
    row.peak_bytes = yardstick.peak_bytes(model, step)
    row.seconds = timing.seconds({"": step}, rounds - 1, device)[""]


def in_new_process(row: Row, fill: Callable[[Row], object], deadline: float, preloaded: Sequence[str] = ()) -> Row:
    """The row as `fill` leaves it in a new interpreter. It has failed if that raises, dies or passes `deadline`.

    torch sets up much on first use, so a fault in a user's first step does not show in a process that has run others.
    With `preloaded`, the process is a fork of a server that has imported those modules and run nothing.
    """
    if time.monotonic() >= deadline:
        return replace(row, note=OUT_OF_TIME, has_failed=True)
    context = multiprocessing.get_context("forkserver" if preloaded else "spawn")
    if preloaded:
        context.set_forkserver_preload([*preloaded])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send_filled, args=(row, fill, theirs))
    # With several GPUs in sight, the Trainer would spread the model over them.
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]):
        process.start()
    theirs.close()
    try:
        process.join(deadline - time.monotonic())
        if process.is_alive():
            return replace(row, note="stopped: out of time", has_failed=True)
        if process.exitcode:
            return replace(row, note=f"the process ended with status {process.exitcode}", has_failed=True)
        return ours.recv()
    finally:
        process.kill()
        process.join()


def _send_filled(row: Row, fill: Callable[[Row], object], pipe: Connection) -> None:
    try:
        fill(row)
    except Exception as error:
        traceback.print_exc()
        note_failure(row, error)
    pipe.send(replace(row, note=row.note[:1000]))  # it must fit the pipe, which is read only after this process ends
