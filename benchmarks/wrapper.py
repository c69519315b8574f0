"""The wrapper against torch's own checkpoint: peaks, FLOPs and bits on the workloads, and its cost per call."""

import argparse
import functools
import time
from collections.abc import Callable

import psutil
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ckptwrap
from benchmarks import peers, workloads, yardstick
from benchmarks.rivals import Bench


def on_workload(bench: Bench) -> None:
    theirs, ours = bench.peer("all blocks"), bench.fresh()
    ckptwrap.apply_checkpointing(ours.model, ours.blocks)
    peak = yardstick.peak_bytes(ours.model, ours.step) / yardstick.peak_bytes(theirs.model, theirs.step)
    flops = yardstick.flops(ours.step) / yardstick.flops(theirs.step)
    verdict = ckptwrap.verify(ours.model, ours.step)
    print(f"{bench.name:13} peak {peak:.4f} and FLOPs {flops:.4f} of torch's; {verdict}", flush=True)


def best_microseconds(calls: dict[str, Callable[[], torch.Tensor]], repeats: int) -> dict[str, float]:
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(20):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                call().sum().backward()
            best[name] = min(best[name], (time.perf_counter() - start) / repeats * 1e6)
    return best


def tiny(layers: int = 1) -> nn.Module:
    return nn.Sequential(*(part for _ in range(layers) for part in (nn.Linear(16, 16), nn.ReLU())), nn.Linear(16, 16))


def per_call() -> None:
    x, ours = torch.randn(4, 16, requires_grad=True), ckptwrap.checkpoint_wrapper(tiny())
    calls = {"unwrapped": tiny(), "torch": functools.partial(checkpoint, tiny(), use_reentrant=False), "ours": ours}
    best = best_microseconds({name: functools.partial(call, x) for name, call in calls.items()}, 100)
    print("microseconds per call:", ", ".join(f"{name} {value:.0f}" for name, value in best.items()))
    for name, run in (("steps", lambda: ours(x).sum().backward()), ("forwards", lambda: ours(x))):
        run()
        before = psutil.Process().memory_info().rss
        for _ in range(1000):
            run()
        print(f"growth of the process over 1,000 {name}: {(psutil.Process().memory_info().rss - before) // 1024} KiB")


def per_operator(layers: int = 50) -> None:
    x, selective = torch.randn(4, 16, requires_grad=True), tiny(layers)
    peers.selective([selective])
    calls = {
        "unwrapped": tiny(layers),
        "torch": selective,
        "ours": ckptwrap.checkpoint_wrapper(tiny(layers), keep="matmul"),
    }
    best = best_microseconds({name: functools.partial(call, x) for name, call in calls.items()}, 5)
    theirs, ours = ((best[name] - best["unwrapped"]) / (2 * layers + 1) for name in ("torch", "ours"))
    print(f"added microseconds per layer with results kept: torch {theirs:.0f}, ours {ours:.0f} ({ours / theirs:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.wrapper", description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(workloads.WORKLOADS), help="NAME or NAME:DEPTH")
    chosen = parser.parse_args().workloads
    per_call()
    per_operator()
    for name, _, depth in (choice.partition(":") for choice in chosen):
        on_workload(Bench(name, int(depth) if depth else None))


if __name__ == "__main__":
    main()
