"""A dry run's peaks against the device's own: unwrapped, with torch's checkpoint, and under the dry run's plan."""

import time
from collections.abc import Iterator

import torch

import ckptwrap
from benchmarks import peers, yardstick
from benchmarks.gpu import races, workloads
from benchmarks.gpu.rows import OUT_OF_MEMORY, Row, note_failure

RACE = "dry run"
_TOLERANCE = 0.05


def rows(name: str, size: workloads.Size, original: workloads.Original, device: str) -> Iterator[list[Row]]:
    def build() -> tuple[torch.nn.Module, yardstick.Step]:
        built = workloads.build(name, size, "cpu")
        return built.model, built.step

    start = time.perf_counter()
    result = ckptwrap.estimate(build, 0.5, optimizer="sgd", progress=False)  # for this machine's own device
    planning_seconds = time.perf_counter() - start
    for way in result.alternatives:
        row, (model, step, blocks) = Row(name, RACE, way.name), original.fresh()
        try:
            if way is result.alternatives[-1]:
                result.plan.apply(model)
                row.planning_seconds = planning_seconds
            elif way is not result.alternatives[0]:
                peers.whole_blocks(blocks)
            yardstick.peak_bytes(model, step)  # a first step allocates workspaces
            start, row.peak_bytes = time.perf_counter(), yardstick.peak_bytes(model, step)
            if device != "cpu":
                torch.cuda.synchronize()
            row.seconds, ratio = time.perf_counter() - start, way.activations_bytes / row.peak_bytes
            row.note = f"predicted {ratio:.3f} of this peak, and {way.predicted_seconds * 1e3:,.1f} ms"
            row.has_failed = abs(ratio - 1) > _TOLERANCE
        except Exception as error:  # the others may still run
            note_failure(row, error)
            row.has_failed = way.fits or row.note != OUT_OF_MEMORY
        races.release_memory()
        yield [row]
