"""The longest sequence that Llama 3 8B with LoRA trains on in the memory of a 24 GiB card.

An 80 GB card would hold so many tokens that one step took minutes, and their offloaded inputs would fill the host.
"""

import time
from collections.abc import Iterator

import torch

from benchmarks import peers, yardstick
from benchmarks.gpu import races
from benchmarks.gpu.rows import Row, note_failure
from benchmarks.gpu.workloads import Original
from benchmarks.longest import fit_at_floor, longest, step_of

WORKLOAD, RACE = "llama_8b_lora", "longest sequence"
_BUDGET_SHARE = 0.5  # of the weights' bytes: 7.5 GiB beside 15 GiB


def rows(original: Original, device: str) -> Iterator[list[Row]]:
    budget = int(_BUDGET_SHARE * sum(weight.nbytes for weight in original.model.parameters()))
    planned = original.inputs["input_ids"].shape[1]
    for rival in ("torch", "fit, host offload"):
        row, (model, step, blocks) = Row(WORKLOAD, RACE, rival), original.fresh()
        seconds: dict[int, float] = {}

        def peak_at(length: int, model: torch.nn.Module = model, seconds: dict[int, float] = seconds) -> int:
            start, peak = time.perf_counter(), yardstick.peak_bytes(model, step_of(model, length))
            seconds[length] = time.perf_counter() - start
            return peak

        try:
            if rival == "torch":
                peers.whole_blocks(blocks)
            else:
                start = time.perf_counter()
                fit_at_floor(model, step, offload="cpu" if device != "cpu" else None, minimize="flops")
                row.planning_seconds = time.perf_counter() - start
            first = (planned // 8, planned // 4) if rival == "torch" else (planned, 2 * planned)
            length, row.peak_bytes = longest(peak_at, budget, first, max(planned // 64, 1))
            row.seconds, row.note = seconds.get(length), f"{length:,} tokens in {budget / 2**20:,.0f} MiB"
            row.has_failed = not length
        except Exception as error:  # the other rival may still run
            note_failure(row, error)
        races.release_memory()
        yield [row]
