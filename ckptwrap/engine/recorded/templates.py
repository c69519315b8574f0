"""Describes the operators that a torch call consists of, and which of them must be ready to run again.

A template is learnt once per signature: the function, and its arguments' layouts and constants. Its slots number the
contents of storages, first those that the call is given and then those that its operators make or overwrite. Views
need no record, since an argument is a slot and a layout.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckptwrap.engine.operators import Facts
from ckptwrap.engine.recorded.layouts import Layout
from ckptwrap.snapshot.settings import OF_ELEMENTWISE, Reading


class Read(NamedTuple):
    """An operator's tensor argument."""

    position: int  # among the slots that the operator reads
    layout: Layout


class Blank:
    """An argument whose contents do not matter."""

    def __init__(self, layout: Layout, nbytes: int) -> None:
        self._layout, self._nbytes = layout, nbytes
        self._is_whole = not layout.offset and 0 not in layout.strides and layout.nbytes == nbytes

    def make(self) -> Tensor:
        layout = self._layout
        if self._is_whole:
            return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)
        return layout.on(torch.empty(self._nbytes, dtype=torch.uint8, device=layout.device).untyped_storage())


class TemplateResult(NamedTuple):
    """A slot that an operator fills."""

    slot: int
    layout: Layout
    position: int  # among what the operator returns, or from -1 downwards among what it writes


class TemplateOperator:
    """One operator of a template. `args` and `kwargs` have a `Read` or a `Blank` in place of each tensor."""

    def __init__(self, facts: Facts, device: torch.device) -> None:
        self.facts, self.call = facts, facts.call
        self.settings = (facts.settings if device.type == "cpu" else facts.settings.of_accelerators).reading()
        self.args: list = []
        self.kwargs: dict[str, Any] = {}
        self.reads: list[int] = []
        self.writes: list[Read | Blank] = []
        self.results: list[TemplateResult] = []
        self.is_repeatable = True
        self.draws_on: torch.device | None = None
        # For the common case, in which every tensor is a positional `Read`, and nothing is drawn.
        self.plain_reads: list[tuple[int, int, Layout]] | None = None  # each argument's position, read and layout
        self.has_one_result = False  # whether the operator fills one slot and returns just that tensor


class SlotSource(NamedTuple):
    """The tensor in which a slot's contents can be found after the call."""

    position: int  # among the call's sources, then its outputs, its saves, and what was retained
    layout: Layout


class Parts(NamedTuple):
    """A saved tensor subclass. Each part is a slot and a layout, more `Parts`, or None if it is held as it is."""

    parts: dict[str, Any]
    assemble: Callable[[dict[str, Any]], Tensor]


@dataclass(slots=True)
class Selection:
    """What one choice of kept results means for a template."""

    held: list[tuple[int, int, Layout]]  # each held slot, with its tensor's position and layout
    masks: list[tuple[int, int, Layout]]  # the same for slots that are held as bits
    recomputed: list[tuple[TemplateOperator, list[int]]]  # each operator, with the slots that it is needed for
    hidden: frozenset[int]  # kept slots that can be reached only by watching the call's operators
    holds_saved: bool
    settings: Reading | None  # the settings that the operators were learnt under, if they may differ between calls


class Template:
    """The operators that one signature of a torch call runs, and the slots that they read and fill."""

    def __init__(self) -> None:
        self.operators: list[TemplateOperator] = []
        self.nbytes: list[int] = []  # by slot
        self.makers: dict[int, TemplateOperator] = {}  # by slot; a source has none
        self.places: dict[int, SlotSource] = {}  # for the slots that the call returns, writes for its caller, or saves
        self.retained: dict[int, SlotSource] = {}  # for other slots, in the run that this template was learnt from
        self.outputs: list[tuple[int, int, Layout]] = []  # position, slot, layout
        self.saves: list[Any] = []  # each a slot and a layout, `Parts`, or None for a tensor held as it is
        self.writes: list[tuple[int, bool]] = []  # sources, and whether each is a statistic that no result depends on
        self.draws_on: torch.device | None = None
        self.is_reusable = True  # for another call with the same signature
        self.by_policy: dict[Any, Selection] = {}
        self._selections: dict[int, Any] = {}

    def finish(self, sources: int, first_saved: int) -> None:
        """Work out what the recorder needs on every call."""
        self.first_saved, self.sources = first_saved, range(sources)
        self.blank_slots = [None] * (len(self.nbytes) - sources)
        self.has_plain_saves = all(type(how) is tuple for how in self.saves)
        # A grouped product leaves its spare rows blank.
        self.leaves_blanks = any("grouped_mm" in operator.facts.name for operator in self.operators)
        self.names: list[tuple[str, str, int, int]] = []  # per operator: name, kind, first slot, a bit per result
        self.kinds: dict[str, int] = {}  # a bit per slot
        self.drawn = 0
        for operator in self.operators:
            facts, first = operator.facts, operator.results[0].slot if operator.results else 0
            self.names.append((facts.name, facts.kind, first, bits := (1 << len(operator.results)) - 1))
            self.kinds[facts.kind] = self.kinds.get(facts.kind, 0) | bits << first
            self.drawn |= bits << first if operator.draws_on else 0

    @functools.cached_property
    def without_keeping(self) -> Selection | None:
        """The selection that recomputes the call's results after they were kept.

        None if that gains little or is unsafe.
        """
        is_costly = not self.kinds.keys().isdisjoint(("attention", "convolution", "matmul"))
        again = self.selection(0) if is_costly and not (self.writes or self.draws_on) else None
        return None if again is None or again.held else again

    def selection(self, kept: int) -> Selection:
        return self._selections.get(kept) or self._selections.setdefault(kept, self.select(kept))

    def select(self, kept: int, has_retained: bool = False) -> Selection | None:
        """The selection for `kept`, a mask of slots. None if the results can neither be held nor computed again."""
        places = self.places | self.retained if has_retained else self.places
        wanted = {slot for slot, maker in self.makers.items() if kept >> slot & 1 or not maker.is_repeatable}
        masks = {slot: noise for slot in wanted if (noise := self.noise_of(slot)) is not None and noise not in wanted}
        held = {self._visible_after(slot) for slot in wanted - masks.keys()}
        needed, running = self._needs(held | masks.keys())
        hidden = frozenset((held & needed) - places.keys())
        if has_retained and hidden:
            bits = sum(1 << slot for slot in hidden)
            return self.select(kept & ~bits, True) if kept & bits else None
        whole = [(slot, *places[slot]) for slot in sorted(held & needed - hidden)]
        bits_only = [(slot, *places[noise]) for slot, noise in masks.items() if slot in needed]
        steps = [(operator, running[operator]) for operator in self.operators if operator in running]
        holds_saved = any(position >= self.first_saved for _, position, _ in whole + bits_only)
        settings = max((step.settings for step, _ in steps), key=lambda own: len(own.values), default=None)
        is_fixed = settings is None or settings.settings in (OF_ELEMENTWISE, OF_ELEMENTWISE.of_accelerators)
        return Selection(whole, bits_only, steps, hidden, holds_saved, None if is_fixed else settings)

    def _needs(self, at_hand: set[int]) -> tuple[set[int], dict[TemplateOperator, list[int]]]:
        needed: set[int] = set()
        running: dict[TemplateOperator, list[int]] = {}
        pending = list(self.places)
        while pending:
            if (slot := pending.pop()) not in needed and (maker := self.makers.get(slot)) is not None:
                needed.add(slot)
                if slot not in at_hand:
                    running.setdefault(maker, []).append(slot)
                    pending += maker.reads
        return needed, running

    def _only_reader(self, slot: int) -> TemplateOperator | None:
        readers = [operator for operator in self.operators if slot in operator.reads]
        return readers[0] if len(readers) == 1 and len(readers[0].results) == 1 else None

    def noise_of(self, slot: int) -> int | None:
        """For a CPU dropout's mask, the slot that the call scales it into and saves. Its zeros are the mask's."""
        scaling = self._only_reader(slot) if self.makers[slot].facts.is_mask else None
        if scaling is None or scaling.facts.name != "div_" or not isinstance(scaling.writes[0], Read):
            return None
        noise, layout, _ = scaling.results[0]
        fills = layout.nbytes == self.nbytes[noise] > 0
        return noise if fills and noise in self.places else None

    def _visible_after(self, slot: int) -> int:
        """The slot to hold in place of a hidden slot. Attention's scores are hidden, but their saved softmax serves."""
        later = slot
        while later not in self.places:
            reader = self._only_reader(later)
            if reader is None or self.nbytes[reader.results[0].slot] > self.nbytes[slot]:
                return slot
            later = reader.results[0].slot
        return later
