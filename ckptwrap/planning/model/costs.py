"""What a block's strategy adds to the step, in time and in FLOPs."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from ckptwrap.measure.trace import Call, HostCosts, Operator, Trace

_MASK_BYTES_PER_SECOND = 4e9
_FASTER_SIDE_WEIGHT = 0.05  # of device or host, whichever does not set the time
_BACKWARD_PER_FORWARD = 2  # two products for each of forward's
_CALLS_PER_TILED = 3  # from Python, in backward, for each of a tile's operators in forward

# Counting FLOPs alone would make every other operator free. This settles ties, the same way on every run.
_FLOPS_PER_BYTE = 1e-3


class Cost(NamedTuple):
    """What a strategy adds to a step."""

    seconds: float = 0.0  # of the device
    flops: float = 0.0
    moved_bytes: float = 0.0
    host_forward_seconds: float = 0.0
    host_backward_seconds: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, self, other))

    def weighted(self, weights: "Cost") -> float:
        return sum(map(operator.mul, self, weights))


class UnwrappedTimes(NamedTuple):
    """The unwrapped step's times. An accelerator works while the host queues more, and the slower sets the time."""

    forward_seconds: float = 0.0  # of the device
    host_forward_seconds: float = 0.0
    host_backward_seconds: float = 0.0
    is_queued: bool = False

    @classmethod
    def of(cls, trace: Trace) -> "UnwrappedTimes":
        count, host = len(trace.outside) + sum(_runs(call.operators) for call in trace.calls), trace.host
        forward, backward = count * host.forward_per_operator, count * host.backward_per_operator
        return cls(trace.forward_seconds, forward, backward, host.is_queued)

    def step_seconds(self, cost: Cost) -> float:
        backward = _BACKWARD_PER_FORWARD * self.forward_seconds + cost.seconds
        host_forward = self.host_forward_seconds + cost.host_forward_seconds
        host_backward = self.host_backward_seconds + cost.host_backward_seconds
        if not self.is_queued:
            return self.forward_seconds + backward + host_forward + host_backward
        return max(self.forward_seconds + backward, host_forward + max(backward, host_backward))

    def slowdown(self, cost: Cost) -> float:
        return 1.0 if cost == Cost() else self.step_seconds(cost) / max(self.step_seconds(Cost()), 1e-9)

    def weights(self) -> list[Cost]:
        """`step_seconds` is the largest of several sums, and the solver takes one at a time."""
        little = _FASTER_SIDE_WEIGHT
        each = [(1, little, little), (1, 1, little), (little, 1, 1)] if self.is_queued else [(1, 1, 1)]
        return [
            Cost(seconds=device, host_forward_seconds=forward, host_backward_seconds=backward)
            for device, forward, backward in each
        ]


class Objective(NamedTuple):
    """What `minimize=` names."""

    of_operator: Callable[[HostCosts, Operator], float]
    weights: Callable[[UnwrappedTimes], list[Cost]]  # the solver runs with each
    of_step: Callable[[UnwrappedTimes, Cost], float]  # and this judges its answers


_FLOP_WEIGHTS = Cost(flops=1, moved_bytes=_FLOPS_PER_BYTE)

TIME = Objective(
    lambda host, operator: operator.seconds + host.recomputing_per_operator,
    UnwrappedTimes.weights,
    UnwrappedTimes.step_seconds,
)
FLOPS = Objective(
    lambda _, operator: operator.flops + _FLOPS_PER_BYTE * (operator.moved_bytes + 1),
    lambda _: [_FLOP_WEIGHTS],
    lambda _, cost: cost.weighted(_FLOP_WEIGHTS),
)


def bytes_moved(_: HostCosts, operator: Operator) -> float:
    """Recomputing few bytes makes for a low peak in the block's own backward, which is what sets the floor."""
    return operator.moved_bytes + 1


def objective_named(name: str) -> Objective:
    if name not in ("time", "flops"):
        raise ValueError(f"minimize must be 'time' or 'flops', not {name!r}.")
    return TIME if name == "time" else FLOPS


def _runs(operators: list[Operator]) -> int:
    return sum(operator.runs for operator in operators)


def _of_operators(operators: list[Operator]) -> Cost:
    return Cost(
        sum(operator.seconds for operator in operators),
        sum(operator.flops for operator in operators),
        1 + sum(operator.moved_bytes for operator in operators),
    )


def of_replayed(host: HostCosts, call: Call, replayed: list[Operator]) -> Cost:
    forward = host.snapshot + host.hooks_per_operator * _runs(call.operators)
    backward = host.rewind + host.replay_per_operator * _runs(replayed)
    return _of_operators(replayed).plus(Cost(host_forward_seconds=forward, host_backward_seconds=backward))


def of_recorded(host: HostCosts, call: Call, replayed: list[Operator], kept: list[int]) -> Cost:
    mask_bytes = sum(call.results[index].nbytes for index in kept if call.results[index].packed_bytes)
    forward = host.recording + host.recording_per_operator * len(call.operators)
    backward = host.opening + host.recomputing_per_operator * len(replayed)
    packing = Cost(seconds=mask_bytes / _MASK_BYTES_PER_SECOND, moved_bytes=1)
    return _of_operators(replayed).plus(packing._replace(host_forward_seconds=forward, host_backward_seconds=backward))


def of_tiles(host: HostCosts, call: Call) -> Cost:
    """Backward computes a tiled module's activations again, all but its last product, and then their gradients."""
    cost = Cost()
    for module in () if call.tiles is None else call.tiles.modules:
        own = [each for each in call.operators if each.name.startswith(f"{module}:")]
        last = next((each.flops / each.runs for each in reversed(own) if each.flops), 0) * call.tiles.number  # type: ignore[union-attr]
        runs = _runs(own)
        forward, backward = runs * host.forward_per_operator, runs * _CALLS_PER_TILED * host.replay_per_operator
        cost = cost.plus(_of_operators(own)).plus(Cost(0, -last, 0, forward, backward))
    return cost._replace(flops=max(cost.flops, 0))


def of_transfer(nbytes: int, bytes_per_second: float, hidden_seconds: float) -> Cost:
    """Out and back. Copies hide behind `hidden_seconds` of compute, but are never quite free."""
    seconds = nbytes / bytes_per_second
    return Cost(seconds=2 * max(seconds - hidden_seconds, 0.05 * seconds), moved_bytes=nbytes)
