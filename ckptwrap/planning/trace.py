"""What one traced step did, in plain numbers. Times are the numbers of a meter's intervals."""

from dataclasses import dataclass, field

NEVER = 1 << 60


@dataclass(slots=True)
class Result:
    """The contents of a storage that a block's operator made."""

    name: str  # as `keep=` takes it
    nbytes: int
    operator: int
    packed_bytes: int = 0  # for a mask, which is kept as bits
    died: int = NEVER  # when forward itself let go of it
    overwritten: bool = False
    is_output: bool = False

    @property
    def kept_bytes(self) -> int:
        return self.packed_bytes or self.nbytes


@dataclass(slots=True)
class Operator:
    name: str
    kind: str
    time: int
    reads: list[int]  # results; inputs and weights are always there
    results: list[int]
    overwrites: list[int]
    repeatable: bool
    flops: int
    moved_bytes: int
    seconds: float = 0.0
    scratch_bytes: int = 0


@dataclass(slots=True)
class Save:
    """A tensor that autograd saved. `result` is None for an input or a weight."""

    result: int | None
    operators_before: int
    opened: int = NEVER
    released: int = NEVER


@dataclass(slots=True)
class Call:
    """One call of a block."""

    block: str
    block_class: str
    start: int
    end: int = 0
    operators: list[Operator] = field(default_factory=list)
    results: dict[int, Result] = field(default_factory=dict)
    saves: list[Save] = field(default_factory=list)
    kept: frozenset[int] = frozenset()  # while it was traced
    submodules: int = 1
    input_bytes: int = 0  # of the inputs that only this call holds on to
    unsaved_input_bytes: int = 0  # the part of those that it would not hold if unwrapped
    linked_bytes: int = 0  # the part that is the previous call's output
    # A call whose operators cannot be recorded is known only as a whole.
    is_opaque: bool = False
    opaque_bytes: int = 0
    opaque_seconds: float = 0.0


@dataclass(slots=True)
class Outside:
    """A storage made in forward, outside the blocks. A copy has the owner of what it was made from."""

    owner: str
    nbytes: int
    born: int
    died: int = NEVER


@dataclass
class Trace:
    calls: list[Call]
    outside: list[Outside]
    peaks: list[int]
    levels: list[int]
    backward_start: int
    forward_seconds: float  # in operators
    forward_flops: int
    launch_seconds: float | None = None  # of the host, per tiny operator on an accelerator
