"""What a dry run does where a step depends on values that it lacks, and the sentences that tell the user so."""

import collections
import functools
import math
import os
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from ckptwrap.dry_run.running.memory import Form
from ckptwrap.engine.operators import Facts
from ckptwrap.errors import CheckpointError

_TORCH, _OURS = (f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))
_CHUNKED = f"{_OURS}chunked{os.sep}loss"
_MOST_READS = 20_000  # at one place in one step; more means a loop that waits for a value to change
_MOST_PLACES = 3
_OTHER_NUMBER = 64.0

BALANCED = "Choices by value ({}) are taken to be balanced, as if every expert got the same number of tokens."
AS_BUILT = "The step looks at the values in its batch ({}), so another batch, such as a padded one, may need more."
_FALSE = "A condition on computed values ({}) is taken to be false."
_TRUE = "A condition on computed values ({}) is taken to be true, or else the step fails or holds less."
_ZERO = "A computed number ({}) is taken to be 0. Another value gave the same peak."
_ALL = "A mask on computed values ({}) is taken to select everything."

_CHOICES = ("argmax", "argmin", "max", "min", "topk", "sort", "multinomial")


class Site(NamedTuple):
    """A line of the user's code, and the instruction in it."""

    place: str
    instruction: int


def _site() -> Site | None:
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if file == torch.nn.init.__file__:
            return None
        if not file.startswith((_TORCH, _OURS)):
            return Site(f"{Path(file).name}:{line}", frame.f_lasti)
    return None


def place() -> str | None:
    """The line that is running, outside torch and this library. None while torch initialises a weight."""
    return getattr(_site(), "place", None)


def place_of(error: BaseException) -> str | None:
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith((_TORCH, _OURS))
    ]
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else None


def reader() -> str | None:
    """The line that reads the batch. None inside the chunked loss, whose peak is highest without padding anyway."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    return None if any(file.startswith(_CHUNKED) for file in files) else place()


def refuse(what: str, at: str | None = None) -> NoReturn:
    raise CheckpointError(
        f"{at or place()} needs {what}, which depends on values that a dry run does not have. "
        "Give that line a fixed size in the function that builds the step, or measure a real step with fit."
    )


class Assumptions:
    """The assumptions that one dry run has made, each with the places where it was made."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = collections.defaultdict(dict)
        self._reads: collections.Counter[str | None] = collections.Counter()
        self.true: set[Site] = set()  # the conditions that are not taken to be false
        self.conditions: list[Site] = []  # that this step has read, in order; a test for NaN is always false
        self.follows_a_nan_test = False
        self.numbers: set[str] = set()  # the places where a float has been read
        self.varied: set[str] = set()  # those where it is not taken to be 0, to see whether that matters

    def begin_step(self) -> None:
        self._reads.clear()
        self.conditions, self.follows_a_nan_test = [], False

    def note(self, assumption: str, at: str | None) -> None:
        if at is not None:
            self._places[assumption][at] = None

    def forget(self) -> None:
        self._places.clear()

    def sentences(self) -> list[str]:
        return [
            assumption.format(", ".join([*places][:_MOST_PLACES]) + " and more" * (len(places) > _MOST_PLACES))
            for assumption, places in self._places.items()
        ]

    def value_of(self, dtype: torch.dtype) -> bool | float:
        """The value to assume for a computed scalar. An integer is refused, since it is likely to be a size."""
        self._reads[at := getattr(site := _site(), "place", None)] += 1
        if not (dtype.is_floating_point or dtype == torch.bool):
            refuse("an integer")
        if at is not None and self._reads[at] > _MOST_READS:
            refuse("the end of a loop")
        if dtype != torch.bool:
            self.note(_ZERO, at)
            self.numbers.update([at] if at else ())
            return _OTHER_NUMBER if at in self.varied else 0.0
        is_open, self.follows_a_nan_test = not self.follows_a_nan_test, False
        if site is not None and is_open:
            self.conditions.append(site)
        self.note(_TRUE if (value := is_open and site in self.true) else _FALSE, at)
        return value

    def selected_by(self, mask: Tensor) -> int:
        self.note(_ALL, place())
        return mask.numel()


def is_choice(facts: Facts, result: Form) -> bool:
    return result.dtype == torch.int64 and facts.name in _CHOICES and ("dim" in facts.positions or facts.is_random)


def balanced_choice(facts: Facts, args: tuple, kwargs: dict[str, Any], shape: tuple[int, ...]) -> Callable[[], Tensor]:
    """A function for indices of that shape, each as frequent as the others, and none twice in one row."""
    scores, dim = args[0], -1 if facts.is_random else facts.argument("dim", args, kwargs)
    options = scores.numel() if dim is None or not scores.dim() else scores.shape[dim]
    has_rows = dim is not None and len(shape) == scores.dim() > 0
    return functools.partial(_in_turn, options, shape, dim if has_rows else None)


def _in_turn(options: int, shape: tuple[int, ...], dim: int | None) -> Tensor:
    indices = torch.arange(math.prod(shape), device="cpu")
    if dim is None:
        return (indices % options).view(shape)
    rows = indices.view(shape).movedim(dim, -1).shape
    if rows[-1] == options:  # an order, whose first few are likely to be taken
        indices += indices // options
    return (indices % options).view(rows).movedim(-1, dim)
