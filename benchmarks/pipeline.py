"""Counts from a budget against the best single ratio, under 1F1B on two processes: `python -m benchmarks.pipeline`."""

import datetime
import os
import sys
import tempfile

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from benchmarks import yardstick
from ckptwrap import GradientCheckpointConfig, PipelineGradientCheckpointConfig

WIDTH, ROWS, MICRO_BATCHES = 64, 256, 4


def block() -> nn.Module:
    return nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))


def compare(layers: int, shares: tuple[float, ...]) -> list[dict]:
    """Runs on both ranks. Budgets are shares of the largest unwrapped peak of any stage."""
    from torch.distributed import pipelining

    rank, part = dist.get_rank(), nn.Sequential(*(block() for _ in range(layers)))
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, MICRO_BATCHES, loss_fn=F.mse_loss)
    batch, x = torch.randn(MICRO_BATCHES * ROWS, WIDTH), torch.randn(ROWS, WIDTH, requires_grad=rank > 0)

    def advance() -> None:
        schedule.step(batch) if rank == 0 else schedule.step(target=batch)

    def step() -> torch.Tensor:
        return part(x) if rank == 0 else F.mse_loss(part(x), batch[:ROWS])

    def peaks() -> list[int]:
        found = [0, 0]
        yardstick.allocate_gradients(part)
        stage.clear_runtime_states()  # or freeing the last step's outputs would count in this one's favour
        dist.all_gather_object(found, yardstick.peak_of(advance))
        return found

    advance()  # the first step infers shapes and allocates the receive buffers
    uniform = []
    for count in range(layers + 1):
        GradientCheckpointConfig(min((count + 0.5) / layers, 1)).apply(part)
        uniform.append(max(peaks()))
    results = []
    for share in shares:
        budget = int(share * uniform[0])
        config = PipelineGradientCheckpointConfig.from_budget(
            [part], [step], budget, num_microbatches=MICRO_BATCHES, group=dist.group.WORLD
        )
        config.apply(part, rank, 2)
        single = next(count for count, peak in enumerate(uniform) if peak <= budget)
        counts = config.num_ckpt_layers_per_stage
        results.append({"share": share, "budget": budget, "peaks": peaks(), "counts": counts, "single": [single] * 2})
    return results


def holds(result: dict) -> bool:
    return max(result["peaks"]) <= result["budget"] and sum(result["counts"]) < sum(result["single"])


def _rank(rank: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store = dist.FileStore(os.path.join(folder, "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=60))
    results = compare(12, (0.8, 0.6, 0.5, 0.4, 0.3))
    dist.destroy_process_group()
    if rank == 0:
        for result in results:
            used = ", ".join(f"{peak / result['budget']:.3f}" for peak in result["peaks"])
            print(
                f"budget {result['share']} of unwrapped: stages peak at {used} of it, checkpointing "
                f"{result['counts']}; a single ratio needs {result['single']}{'' if holds(result) else '  MISSED'}",
                flush=True,
            )
        sys.exit(0 if all(map(holds, results)) else 1)


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        try:
            torch.multiprocessing.spawn(_rank, (folder,), nprocs=2)
        except torch.multiprocessing.ProcessExitedException:
            return 1
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
