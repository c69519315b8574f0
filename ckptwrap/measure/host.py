"""Measures what each kind of region costs the host, on this machine and for this device."""

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ckptwrap import _compat, contexts
from ckptwrap.measure.trace import HostCosts
from ckptwrap.wrapper import checkpoint_wrapper

_WIDTH = 8  # so narrow that kernels take no time
_OPERATORS_PER_LAYER = 4
_FEW, _MANY = 1, 8  # layers
_ROUNDS = 7
_LEAST_SECONDS = 1e-7


class _Layer(nn.Module):
    """A few operators on tensors so small that only the host takes time."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(_WIDTH, _WIDTH, device=device, dtype=torch.float32))
        self.activation = nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        return x + self.activation(nn.functional.linear(x, self.weight)) * x


def _seconds(block: nn.Module, x: Tensor) -> tuple[float, float]:
    """Of forward and of backward. Nothing waits for the device, whose queue these few kernels cannot fill."""
    start = time.perf_counter()
    y = block(x)
    middle = time.perf_counter()
    y.backward(x.detach())
    return middle - start, time.perf_counter() - middle


def _measure(device: torch.device) -> HostCosts:
    wraps: list[Callable[[nn.Module], nn.Module]] = [
        lambda block: block,
        checkpoint_wrapper,
        functools.partial(checkpoint_wrapper, keep="0:mm#0"),  # by name, as in a plan
    ]
    blocks = [wrap(nn.Sequential(*(_Layer(device) for _ in range(count)))) for wrap in wraps for count in (_FEW, _MANY)]
    x = torch.zeros(1, _WIDTH, _WIDTH, device=device, dtype=torch.float32, requires_grad=True)
    rounds = [[_seconds(block, x) for block in blocks] for _ in range(_ROUNDS)]
    best = [[min(times) for times in zip(*own)] for own in zip(*rounds)]  # per block: forward, backward

    def line(kind: int, direction: int, above: tuple[float, float] = (0.0, 0.0)) -> tuple[float, float]:
        """Seconds per call and per operator."""
        few, many = best[2 * kind][direction], best[2 * kind + 1][direction]
        slope = (many - few) / ((_MANY - _FEW) * _OPERATORS_PER_LAYER)
        fixed = few - slope * _FEW * _OPERATORS_PER_LAYER
        return max(fixed - above[0], _LEAST_SECONDS), max(slope - above[1], _LEAST_SECONDS)

    forward, backward = line(0, 0), line(0, 1)
    whole = *line(1, 0, forward), *line(1, 1, backward)
    recorded = *line(2, 0, forward), *line(2, 1, backward)
    return HostCosts(forward[1], backward[1], *whole, *recorded, device.type != "cpu")


@functools.cache
def costs_on(device: torch.device) -> HostCosts:
    """It takes a fraction of a second, draws no random numbers, and is hidden from the caller's modes."""
    with (
        _compat.without_modes(),
        torch.autocast(device.type, enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        contexts.enable_checkpointing(),
    ):
        return _measure(device)
