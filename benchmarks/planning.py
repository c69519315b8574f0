"""What planning costs: its time on models of very many operators, and its memory and floor on the workloads."""

import argparse
import time

import torch
from torch import nn

import ckptwrap
from benchmarks import yardstick
from benchmarks.rivals import Bench


def _long_blocks() -> nn.Module:
    return nn.Sequential(
        *(nn.Sequential(*(layer for _ in range(2500) for layer in (nn.Linear(16, 16), nn.Tanh()))) for _ in range(4))
    )


def _many_blocks() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(1000)))


def planning_time(name: str, model: nn.Module) -> None:
    x = torch.randn(4, 16, 16)

    def step() -> torch.Tensor:
        return model(x).square().mean()

    seconds, start = yardstick.seconds({name: step}, 2)[name], time.perf_counter()
    ckptwrap.fit(model, step, 0.5, progress=False)
    print(f"{name}: planned in {time.perf_counter() - start:.1f} s; a step takes {seconds:.2f} s", flush=True)


def planning_memory(bench: Bench) -> None:
    peer, (model, step, _) = bench.peer("all blocks"), bench.fresh()
    theirs = yardstick.peak_bytes(peer.model, peer.step)
    yardstick.allocate_gradients(model)
    ours = yardstick.peak_of(lambda: ckptwrap.fit(model, step, theirs, progress=False))
    try:
        ckptwrap.fit(model, step, 1, progress=False)
    except ckptwrap.BudgetError as error:
        floor = error.floor_bytes
    print(
        f"{bench.name:13} over the all-blocks peak: planning {ours / theirs:.3f}, floor {floor / theirs:.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.planning", description=__doc__)
    parser.add_argument("workloads", nargs="*", help="NAME or NAME:DEPTH")
    chosen = parser.parse_args().workloads
    planning_time("4 blocks of 5,000 operators", _long_blocks())
    planning_time("1,000 tiny attention blocks", _many_blocks())
    for name, _, depth in (choice.partition(":") for choice in chosen):
        planning_memory(Bench(name, int(depth) if depth else None))


if __name__ == "__main__":
    main()
