"""What offload frees and what it costs: the disk tier on a CPU, and host memory where there is a GPU."""

import ctypes
import sys

import psutil
import torch
from torch import nn

import ckptwrap
from benchmarks.rivals import Bench, restart_with_steady_malloc
from benchmarks.timing import seconds


def blocks(count: int, width: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(count))
    )


def resident_bytes() -> int:
    """The process's own figure, which also sees the writer's thread."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


def held_after_forward() -> None:
    x = torch.randn(32768, 32, requires_grad=True)
    for offload in (None, "disk"):
        held = {}
        for count in (16, 64):
            model = ckptwrap.apply_checkpointing(blocks(count, 32), offload=offload)
            model(x).sum().backward()
            before, loss = resident_bytes(), model(x).sum()
            held[count] = resident_bytes() - before
            loss.backward()
        print(
            f"offload={offload}: 64 blocks hold {(held[64] - held[16]) / x.nbytes:.1f} inputs more than 16", flush=True
        )


def time_on_disk(rounds: int = 3) -> None:
    bench = Bench("vit_base", None)
    runs = {offload: bench.fresh() for offload in ("none", "disk")}
    for offload, run in runs.items():
        ckptwrap.apply_checkpointing(run.model, run.blocks, offload=None if offload == "none" else offload)
    best = seconds({name: run.step for name, run in runs.items()}, rounds, "cpu")
    print(f"vit_base: {best['disk']:.2f} s on the disk tier, {best['disk'] / best['none']:.3f} of that without offload")


def time_on_gpu(width: int = 4096) -> None:
    from fairscale.nn.checkpoint import checkpoint_wrapper

    x = torch.randn(16384, width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with torch.device("cuda"):
        plain, ours, fairscale = (blocks(8, width).to(x) for _ in range(3))
    ckptwrap.apply_checkpointing(plain)
    ckptwrap.apply_checkpointing(ours, offload_to_cpu=True)
    for block in fairscale:
        checkpoint_wrapper(block, offload_to_cpu=True)

    def save_on_cpu() -> torch.Tensor:
        with torch.autograd.graph.save_on_cpu(pin_memory=True):
            return plain(x).sum()

    steps = {name: (lambda m=m: m(x).sum()) for name, m in (("none", plain), ("ours", ours), ("fairscale", fairscale))}
    best = seconds({**steps, "save_on_cpu": save_on_cpu}, 5, "cuda")
    print("step time over no offload:", ", ".join(f"{name} {value / best['none']:.3f}" for name, value in best.items()))


def main() -> None:
    restart_with_steady_malloc()
    if torch.cuda.is_available():
        time_on_gpu()
    held_after_forward()
    time_on_disk()


if __name__ == "__main__":
    main()
