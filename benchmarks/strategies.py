"""Peak memory and FLOPs of the layer strategies and of Chen et al. on graphs: `python -m benchmarks.strategies`."""

import math
import statistics
from collections.abc import Callable

import torch
from torch import fx, nn

from benchmarks import yardstick
from ckptwrap.strategies.fx.chen import MetaInfoProp, chen_greedy, chen_sqrtn
from ckptwrap.strategies.layers.checkpointer import GradientCheckpointer

WIDTH = 64


class Loop(nn.Module):
    def __init__(self, layers: list[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


class Residual(nn.Module):
    """Two layers, as in the paper's count: each a convolution, a BatchNorm and a ReLU."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(channels, channels, 3, padding=1, bias=False) for _ in range(2))
        self.norm1, self.norm2 = (nn.BatchNorm2d(channels) for _ in range(2))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.relu(x + self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x))))))


def pairs(depth: int) -> list[nn.Module]:
    return [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(depth)]


STACKS: dict[str, Callable[[int], nn.Module]] = {
    "Sequential": lambda depth: nn.Sequential(*pairs(depth)),
    "flat Sequential": lambda depth: nn.Sequential(*(leaf for pair in pairs(depth) for leaf in pair.children())),
    "ModuleList loop": lambda depth: Loop(pairs(depth)),
}


def peak(model: nn.Module, x: torch.Tensor) -> int:
    return yardstick.peak_bytes(model, lambda: model(x).sum())


def extra_forwards(model: nn.Module, x: torch.Tensor, plain_flops: int) -> float:
    """`x` requires grad, so that every backward costs two forwards."""
    return (yardstick.flops(lambda: model(x).sum()) - plain_flops) / (plain_flops / 3)


def report(what: str, value: float, limit: float) -> bool:
    print(f"{what:<62}{value:7.3f}   at most {limit:<5}{'' if value <= limit else 'MISSED'}", flush=True)
    return value <= limit


def layers() -> list[bool]:
    x, met = torch.randn(256, WIDTH, requires_grad=True), []
    apply = GradientCheckpointer().apply_checkpointing
    for name, build in STACKS.items():
        model = build(400)
        plain_peak, plain_flops = peak(model, x), yardstick.flops(lambda model=model: model(x).sum())
        wrapped_peak = peak(apply(model), x)
        met += [
            report(f"SQRT_N, {name}: peak of 400 layers over unwrapped", wrapped_peak / plain_peak, 0.15),
            report(f"SQRT_N, {name}: extra forwards", extra_forwards(model, x, plain_flops), 1),
            report(f"SQRT_N, {name}: peak of 1,600 layers over 400", peak(apply(build(1600)), x) / wrapped_peak, 2.3),
        ]
    return met


def graphs(depths: tuple[int, ...] = (100, 200, 500, 1000)) -> list[bool]:
    x, met = torch.randn(8, 8, 16, 16, requires_grad=True), []
    peaks: dict[str, list[int]] = {"unwrapped": [], "chen_sqrtn": [], "chen_greedy": []}
    extra = dict.fromkeys(peaks, 0.0)
    for depth in depths:
        traced = fx.symbolic_trace(nn.Sequential(*(Residual(8) for _ in range(depth // 2))))
        MetaInfoProp(traced).run(x)
        peaks["unwrapped"].append(peak(traced, x))
        plain_flops = yardstick.flops(lambda traced=traced: traced(x).sum())
        for algorithm in (chen_sqrtn, chen_greedy):
            name, model = algorithm.__name__, algorithm(traced)
            peaks[name].append(peak(model, x))
            extra[name] = max(extra[name], extra_forwards(model, x, plain_flops))
    for name, found in peaks.items():
        power = statistics.linear_regression(list(map(math.log, depths)), list(map(math.log, found))).slope
        mebibytes = ", ".join(f"{value / 2**20:.2f}" for value in found)
        print(f"{name}: {mebibytes} MiB at {depths} layers, depth to the power {power:.3f}")
        if name != "unwrapped":
            met += [report(f"{name}: power of depth", power, 0.6), report(f"{name}: extra forwards", extra[name], 1)]
    return met


def main() -> int:
    torch.manual_seed(0)
    return 0 if all(layers() + graphs()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
