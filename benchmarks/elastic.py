"""The elastic controller on 200 batches over an eightfold range of sizes: `python -m benchmarks.elastic`.

`--all` runs every kind of block in every order, which takes minutes.
"""

import functools
import random
import sys

import torch
import torch.utils.checkpoint
from torch import nn

from benchmarks import yardstick
from ckptwrap import ElasticModuleMixin, LinearMemoryController

WIDTH, DEPTH, SMALLEST = 32, 12, 64


class Mlp(nn.Module):
    def __init__(self, factor: int = 4) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, factor * WIDTH), nn.Linear(factor * WIDTH, WIDTH)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.down(nn.functional.gelu(self.up(x)))


class Attention(Mlp):
    """Holds its scores, so that memory is quadratic in size."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward((x @ x.T / WIDTH).softmax(-1) @ x)


class Flagged(Mlp):
    use_checkpoint = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.use_checkpoint:
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)
        return super().forward(x)


class Net(ElasticModuleMixin, nn.Module):
    def __init__(self, blocks: list[nn.Module]) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block in self.blocks:
            x = block(x)
        return x


def fixed_step(model: Net, ratio: float, size: int) -> yardstick.Step:
    def step() -> torch.Tensor:
        with model.with_mem_ratio(ratio):
            return model(x).sum()

    x = torch.randn(size, WIDTH)
    return step


def controlled(model: Net, budget: int, sizes: list[int]) -> tuple[list[int], list[float]]:
    """Each batch's peak and ratio."""
    controller, peaks, ratios = LinearMemoryController(budget), [], []
    model.register_memory_controller(controller)
    yardstick.allocate_gradients(model)

    def step(x: torch.Tensor) -> None:
        with controller.record():
            model(x).sum().backward()

    for size in sizes:
        ratios.append(controller.get_mem_ratio(size * WIDTH))
        peaks.append(yardstick.peak_of(functools.partial(step, torch.randn(size, WIDTH))))
    model.register_memory_controller(None)
    return peaks, ratios


def run(model: Net, sizes: list[int], share: float | None) -> tuple[float, float]:
    """The worst peak over the budget, and replayed FLOPs over the best fixed ratio's. No share means the floor."""
    largest, depth = max(sizes), len(model.blocks)
    candidates = [1.0, *(1 - (count - 1.5) / depth for count in range(2, depth + 1))]
    peaks_at = {ratio: yardstick.peak_bytes(model, fixed_step(model, ratio, largest)) for ratio in candidates}
    budget = peaks_at[candidates[-1]] if share is None else int(share * peaks_at[1.0])
    best = next(ratio for ratio in candidates if peaks_at[ratio] <= budget)
    peaks, ratios = controlled(model, budget, sizes)

    @functools.cache
    def per_row(ratio: float) -> tuple[float, float]:
        """Replayed FLOPs are a·size + b·size², so two counts give them at every size."""
        one, two = (
            (yardstick.flops(fixed_step(model, ratio, size)) - yardstick.flops(fixed_step(model, 1.0, size))) / size
            for size in (1, 2)
        )
        return 2 * one - two, two - one

    def replayed(chosen: list[float]) -> float:
        return sum(size * (per_row(ratio)[0] + per_row(ratio)[1] * size) for ratio, size in zip(chosen, sizes))

    return max(peaks) / budget, replayed(ratios) / replayed([best] * len(sizes))


def main(every_case: bool = False) -> int:
    torch.manual_seed(0)
    ascending = [round(SMALLEST * (1 + 7 * index / 199)) for index in range(200)]
    orders = {
        "shuffled": random.Random(0).sample(ascending, 200),
        "ascending": ascending,
        "descending": ascending[::-1],
    }
    cases = [(Mlp, "shuffled", 0.7), (Attention, "ascending", 0.7)]
    if every_case:
        cases = [(block, order, 0.7) for block in (Mlp, Attention, Flagged) for order in orders]
        cases.append((Attention, "shuffled", None))
    met = True
    for block, order, share in cases:
        peak, flops = run(Net([block() for _ in range(DEPTH)]), orders[order], share)
        holds = peak <= 1 and (share is None or flops <= 0.5)
        print(
            f"{block.__name__:<10}{order:<11}budget {share or 'floor':<6} worst peak {peak:.3f} of it; "
            f"replays {flops:.3f} of the best fixed ratio's FLOPs{'' if holds else '  MISSED'}",
            flush=True,
        )
        met &= holds
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main("--all" in sys.argv))
