"""What a way of running a block adds to the step, in time and in FLOPs."""

import operator
from collections.abc import Callable
from typing import NamedTuple

from ckptwrap.planning.trace import Call, Operator, Trace

# The host's work, in launches: the time that it takes to issue one tiny operator. Roughly fitted to the benchmark's
# workloads on a GPU. On a CPU it decides only between choices for very small blocks.
_EAGER = 4  # per operator of a module's Python forward
_EAGER_BACKWARD = 6
_REGION = 12  # per call that is replayed whole, in each direction
_SURVEY = 5  # per submodule of a wrapped call
_RECORD = 7.5  # per operator of a forward that keeps results
_RERUN = 4.5  # per operator that it recomputes
_OPEN = 1  # per tensor that it saves
_CPU_LAUNCH_SECONDS = 2.5e-6

_MASK_BYTES_PER_SECOND = 4e9
_BACKWARD_PER_FORWARD = 2  # two products for each of forward's

# Counting FLOPs alone would make every other operator free. This settles ties, the same way on every run.
_FLOPS_PER_BYTE = 1e-3


class Cost(NamedTuple):
    seconds: float = 0.0  # of the device
    flops: float = 0.0
    moved_bytes: float = 0.0
    forward_launches: float = 0.0
    backward_launches: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(*map(operator.add, self, other))

    def weighted(self, weights: "Cost") -> float:
        return sum(map(operator.mul, self, weights))


class Pace(NamedTuple):
    """The unwrapped step. An accelerator empties a queue while the host fills it, and the slower sets the time."""

    forward_seconds: float = 0.0
    operators: float = 0
    launch_seconds: float = _CPU_LAUNCH_SECONDS
    is_queued: bool = False

    @classmethod
    def of(cls, trace: Trace) -> "Pace":
        operators = len(trace.outside) + sum(len(call.operators) for call in trace.calls)
        launch = trace.launch_seconds
        return cls(trace.forward_seconds, operators, launch or _CPU_LAUNCH_SECONDS, launch is not None)

    def step_seconds(self, cost: Cost) -> float:
        backward = _BACKWARD_PER_FORWARD * self.forward_seconds + cost.seconds
        if not self.is_queued:
            launches = cost.forward_launches + cost.backward_launches
            return self.forward_seconds + backward + self.launch_seconds * launches
        host_forward = self.launch_seconds * (_EAGER * self.operators + cost.forward_launches)
        host_backward = self.launch_seconds * (_EAGER_BACKWARD * self.operators + cost.backward_launches)
        return max(self.forward_seconds + backward, host_forward + max(backward, host_backward))

    def slowdown(self, cost: Cost) -> float:
        return 1.0 if cost == Cost() else self.step_seconds(cost) / max(self.step_seconds(Cost()), 1e-9)

    def weights(self) -> list[Cost]:
        """`step_seconds` is the largest of several sums, and the solver takes one at a time."""
        launch = self.launch_seconds
        if not self.is_queued:
            return [Cost(1, 0, 0, launch, launch)]
        tie = launch / 20
        return [Cost(1, 0, 0, tie, tie), Cost(1, 0, 0, launch, tie), Cost(0.05, 0, 0, launch, launch)]


class Objective(NamedTuple):
    of_operator: Callable[[Operator], float]
    weights: Callable[[Pace], list[Cost]]  # the solver runs with each
    of_step: Callable[[Pace, Cost], float]  # and this judges its answers


_FLOP_WEIGHTS = Cost(0, 1, _FLOPS_PER_BYTE)

TIME = Objective(lambda operator: operator.seconds + _RERUN * _CPU_LAUNCH_SECONDS, Pace.weights, Pace.step_seconds)
FLOPS = Objective(
    lambda operator: operator.flops + _FLOPS_PER_BYTE * (operator.moved_bytes + 1),
    lambda _: [_FLOP_WEIGHTS],
    lambda _, cost: cost.weighted(_FLOP_WEIGHTS),
)


def bytes_moved(operator: Operator) -> float:
    """Recomputing few bytes makes for a low peak in the block's own backward, which is what sets the floor."""
    return operator.moved_bytes + 1


def objective_named(name: str) -> Objective:
    if name not in ("time", "flops"):
        raise ValueError(f"minimize must be 'time' or 'flops', not {name!r}.")
    return TIME if name == "time" else FLOPS


def _of_operators(operators: list[Operator]) -> Cost:
    return Cost(
        sum(operator.seconds for operator in operators),
        sum(operator.flops for operator in operators),
        1 + sum(operator.moved_bytes for operator in operators),
    )


def of_whole(call: Call, replayed: list[Operator]) -> Cost:
    launches = _REGION + _SURVEY * call.submodules
    own = Cost(call.opaque_seconds, 0, call.opaque_bytes, launches, launches + _EAGER * len(replayed))
    return _of_operators(replayed).plus(own)


def of_selective(call: Call, replayed: list[Operator], kept: list[int]) -> Cost:
    mask_bytes = sum(call.results[index].nbytes for index in kept if call.results[index].packed_bytes)
    forward = _SURVEY * call.submodules + _RECORD * len(call.operators)
    backward = _OPEN * len(call.saves) + _RERUN * len(replayed)
    return _of_operators(replayed).plus(Cost(mask_bytes / _MASK_BYTES_PER_SECOND, 0, 1, forward, backward))


def of_transfer(nbytes: int, bytes_per_second: float, hidden_seconds: float) -> Cost:
    """Out and back. Copies hide behind `hidden_seconds` of compute, but are never quite free."""
    seconds = nbytes / bytes_per_second
    return Cost(2 * max(seconds - hidden_seconds, 0.05 * seconds), 0, nbytes)
