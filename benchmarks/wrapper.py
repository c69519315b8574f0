"""The wrapper against torch's own checkpoint: peaks, FLOPs and bits on the workloads, and the process's growth."""

import argparse

import psutil
import torch
from torch import nn

import ckptwrap
from benchmarks import workloads, yardstick
from benchmarks.rivals import Bench


def on_workload(bench: Bench) -> None:
    theirs = bench.peer("all blocks")
    their_peak, their_flops = yardstick.peak_bytes(theirs.model, theirs.step), yardstick.flops(theirs.step)
    for keep in (None, ()):
        ours = bench.fresh()
        ckptwrap.apply_checkpointing(ours.model, ours.blocks, keep=keep)
        peak, flops = yardstick.peak_bytes(ours.model, ours.step) / their_peak, yardstick.flops(ours.step) / their_flops
        verdict = ckptwrap.verify(ours.model, ours.step)
        print(
            f"{bench.name:13} keep={keep!s:5} peak {peak:.4f} and FLOPs {flops:.4f} of torch's; {verdict}", flush=True
        )


def growth() -> None:
    x, block = torch.randn(4, 16, requires_grad=True), nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16))
    for keep in (None, "matmul"):
        ckptwrap.checkpoint_wrapper(block, keep=keep)
        for name, run in (("steps", lambda: block(x).sum().backward()), ("forwards", lambda: block(x))):
            run()
            before = psutil.Process().memory_info().rss
            for _ in range(1000):
                run()
            grown = psutil.Process().memory_info().rss - before
            print(f"keep={keep!r}: the process grew by {grown // 1024} KiB over 1,000 {name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wrapper", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.WORKLOADS), help="NAME or NAME:DEPTH")
    chosen = parser.parse_args().workloads
    growth()
    for name, _, depth in (choice.partition(":") for choice in chosen):
        on_workload(Bench(name, int(depth) if depth else None))


if __name__ == "__main__":
    main()
