"""What a way of running a block adds to the step, in seconds and in FLOPs."""

from collections.abc import Callable
from typing import NamedTuple

from ckptwrap.planning.trace import Call, Operator

# The engine's own work, as measured on a desktop core. It decides only between choices for very small blocks.
_RECORD_SECONDS = 20e-6  # per operator of a forward that keeps results
_RERUN_SECONDS = 10e-6  # per operator that it recomputes
_REGION_SECONDS = 100e-6  # per call that is replayed whole
_SURVEY_SECONDS = 15e-6  # per submodule of such a call
_MASK_BYTES_PER_SECOND = 4e9

# Counting FLOPs alone would make every other operator free. This settles ties, the same way on every run.
_FLOPS_PER_BYTE = 1e-3


class Cost(NamedTuple):
    seconds: float = 0.0
    flops: float = 0.0
    moved_bytes: float = 0.0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.seconds + other.seconds, self.flops + other.flops, self.moved_bytes + other.moved_bytes)


class Objective(NamedTuple):
    of_operator: Callable[[Operator], float]
    of_cost: Callable[[Cost], float]


TIME = Objective(lambda operator: operator.seconds + _RERUN_SECONDS, lambda cost: cost.seconds)
FLOPS = Objective(
    lambda operator: operator.flops + _FLOPS_PER_BYTE * (operator.moved_bytes + 1),
    lambda cost: cost.flops + _FLOPS_PER_BYTE * cost.moved_bytes,
)
# Recomputing few bytes makes for a low peak in the block's own backward, which is what sets the floor.
BYTES = Objective(lambda operator: operator.moved_bytes + 1, lambda cost: cost.moved_bytes)


def objective_named(name: str) -> Objective:
    if name not in ("time", "flops"):
        raise ValueError(f"minimize must be 'time' or 'flops', not {name!r}.")
    return TIME if name == "time" else FLOPS


def _of_operators(operators: list[Operator], seconds: float) -> Cost:
    return Cost(
        seconds + sum(operator.seconds for operator in operators),
        sum(operator.flops for operator in operators),
        1 + sum(operator.moved_bytes for operator in operators),
    )


def of_whole(call: Call, replayed: list[Operator]) -> Cost:
    cost = _of_operators(replayed, _REGION_SECONDS + _SURVEY_SECONDS * call.submodules)
    return cost.plus(Cost(call.opaque_seconds, 0, call.opaque_bytes))


def of_selective(call: Call, replayed: list[Operator], kept: list[int]) -> Cost:
    mask_bytes = sum(call.results[index].nbytes for index in kept if call.results[index].packed_bytes)
    seconds = _RECORD_SECONDS * len(call.operators) + _RERUN_SECONDS * len(replayed)
    return _of_operators(replayed, seconds).plus(Cost(mask_bytes / _MASK_BYTES_PER_SECOND, 0, 1))


def of_transfer(nbytes: int, bytes_per_second: float, hidden_seconds: float) -> Cost:
    """Out and back. Copies hide behind `hidden_seconds` of compute, but are never quite free."""
    seconds = nbytes / bytes_per_second
    return Cost(2 * max(seconds - hidden_seconds, 0.05 * seconds), 0, nbytes)
