"""Computes expressions a chunk of rows at a time. Expressions that are asked for together share one pass."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckptwrap import _compat, devices
from ckptwrap.chunked.lazy.expressions import RowCall, RowNode, Shared, Total
from ckptwrap.chunked.lazy.held import Constants
from ckptwrap.chunked.lazy.layout import Rows, as_index

# Given the number of rows and the bytes that each takes while it is computed, this gives a chunk's rows.
ChunkSize = Callable[[int, float], int]

_FIRST_TRY = 4096  # rows


@contextmanager
def computing(device: torch.device) -> Iterator[None]:
    """A context without autocast and autograd: an expression has its own casts, and the graph above it its gradient."""
    with torch.inference_mode(False), torch.no_grad(), _compat.no_function_modes():  # noqa: SIM117
        with torch.autocast(device.type, enabled=False):
            yield


class _Sink:
    """The receiver of the computed rows of `node`."""

    node: RowNode

    def allocate(self, device: torch.device) -> Tensor:
        """Allocate the uninitialised memory that the sink holds from its first chunk on."""
        raise NotImplementedError

    def take(self, rows: range, values: Any) -> None:
        raise NotImplementedError

    def finish(self) -> None:
        pass


class _Filling(_Sink):
    """Puts a node's rows in memory of their own."""

    def __init__(self, node: RowNode, inner: int, is_unowned: Callable[[Tensor], bool]) -> None:
        self.node, self._inner, self._is_unowned = node, inner, is_unowned
        self.memory: Any = None

    def allocate(self, device: torch.device) -> Tensor:
        self.memory = torch.empty(self.node.rows * self.node.width, dtype=self.node.dtype, device=device)
        return self.memory

    def take(self, rows: range, values: Tensor) -> None:
        node, inner = self.node, self._inner
        if self.memory is None:
            is_all = len(rows) == node.rows and inner == 1 and values.dtype == node.dtype and values.is_contiguous()
            if is_all and self._is_unowned(values):
                self.memory = values.view(-1)
                return
            self.allocate(values.device)
        if inner == 1:
            self.memory.view(-1, node.width)[rows.start : rows.stop] = values
        else:
            outer, within = (as_index(part, values.device) for part in np.divmod(np.array(rows), inner))
            self.memory.view(-1, node.width, inner)[outer, :, within] = values.to(node.dtype)


class _Summing(_Sink):
    """Adds up a total, in fp32 at least."""

    def __init__(self, total: Total) -> None:
        assert total.terms is not None
        self.node, self._total = total.terms, total
        self._sum: Any = None

    def allocate(self, device: torch.device) -> Tensor:
        total = self._total
        dtype = torch.promote_types(total.dtype, torch.float32) if total.dtype.is_floating_point else total.dtype
        self._sum = torch.empty(total.shape, dtype=dtype, device=device)
        return self._sum

    def take(self, rows: range, values: Any) -> None:
        if self._sum is None:
            self.allocate(values[0].device).zero_()
        self._total.add(self._sum, *values)

    def finish(self) -> None:
        self._total.value, self._total.terms, self._sum = self._sum.to(self._total.dtype), None, None


class _Operation(NamedTuple):
    """One line of a chunk's schedule: a node to compute, or a sink to hand a result to."""

    target: Any
    rows: Rows
    needed: list[int]  # earlier lines
    freed: list[int]


def _schedule(sinks: Sequence[_Sink], rows: range) -> list[_Operation]:
    """The operations of one chunk. Each node is computed once for the same rows, and freed after its last use."""
    lines: list[_Operation] = []
    known: dict[tuple, int] = {}
    for sink in sinks:
        lines.append(_Operation(sink, rows, [_visit(sink.node, rows, lines, known)], []))
    last_uses = {needed: line for line in lines for needed in line.needed}
    for needed, line in last_uses.items():
        line.freed.append(needed)
    return lines


def _visit(node: RowNode, rows: Rows, lines: list[_Operation], known: dict[tuple, int]) -> int:
    if (key := (node, rows if isinstance(rows, range) else rows.tobytes())) not in known:
        needed = [_visit(*need, lines, known) for need in node.needs(rows)]
        known[key] = len(lines)
        lines.append(_Operation(node, rows, needed, []))
    return known[key]


def _peak_bytes(lines: list[_Operation]) -> int:
    """Peak bytes of the tensors that grow with the chunk."""
    sizes = [
        len(rows) * node.row_bytes if isinstance(node, RowNode) and node.rows > 1 else 0 for node, rows, *_ in lines
    ]
    level = peak = 0
    for line, size in zip(lines, sizes):
        peak = max(peak, level + size)
        level += size - sum(sizes[index] for index in line.freed)
    return peak


def _chunks(sinks: Sequence[_Sink], count: int, chunk_size: ChunkSize | None) -> Iterator[list[_Operation]]:
    """Yield the schedule of each chunk of `count` rows. A schedule's last line has the chunk's rows."""
    start, size = 0, count if chunk_size is None else min(count, _FIRST_TRY)
    while start < count:
        lines = _schedule(sinks, rows := range(start, min(start + size, count)))
        if chunk_size is not None:
            allowed = chunk_size(count, _peak_bytes(lines) / len(rows))
            if allowed < len(rows) or (allowed > size == _FIRST_TRY and not start):
                size = allowed
                continue
        yield lines
        start = rows.stop


def _run(
    sinks: Sequence[_Sink], count: int, device: torch.device, chunk_size: ChunkSize | None, constants: Constants
) -> None:
    chunks = _chunks(sinks, count, chunk_size)
    first = next(chunks)
    if devices.of(device).has_values or count <= 2 * len(first[-1].rows):
        for lines in itertools.chain([first], chunks):
            _run_chunk(lines, constants)
    else:
        _run_for_all(sinks, _distinct_chunks(first, chunks, count), device, constants)
    for sink in sinks:
        sink.finish()


def _run_chunk(lines: list[_Operation], constants: Constants) -> None:
    values: list[Any] = [None] * len(lines)
    for index, (target, rows, needed, freed) in enumerate(lines):
        if isinstance(target, RowNode):
            values[index] = target.compute(rows, [values[line] for line in needed], constants)
        else:
            target.take(rows, values[needed[0]])
        for line in freed:
            values[line] = None


def _distinct_chunks(
    first: list[_Operation], rest: Iterator[list[_Operation]], count: int
) -> list[tuple[list[_Operation], int]]:
    """One example of each kind of chunk, with the count of that kind. Chunks differ where a loss skips tokens."""
    if all(line.target.is_regular for line in first if isinstance(line.target, RowNode)):
        return [(first, -(-count // len(first[-1].rows)))]
    examples: dict[tuple, list[_Operation]] = {}
    counts = collections.Counter[tuple]()
    for lines in itertools.chain([first], rest):
        work = tuple((node, node.work(rows)) for node, rows, *_ in lines if isinstance(node, RowNode))
        examples.setdefault(work, lines)
        counts[work] += 1
    return [(lines, counts[work]) for work, lines in examples.items()]


def _cast_weights(lines: list[_Operation], constants: Constants) -> None:
    """Cast the chunk's weights beforehand.

    A pass casts each weight once, so the casts must not count for every chunk.
    """
    for target, rows, *_ in lines:
        for argument in target.arguments if isinstance(target, RowCall) else ():
            if isinstance(argument, Shared):
                argument.take(rows, constants)


def _run_for_all(
    sinks: Sequence[_Sink], kinds: list[tuple[list[_Operation], int]], device: torch.device, constants: Constants
) -> None:
    """In a dry run, let one chunk stand for all of its kind, beside the results and casts that earlier chunks leave."""
    for sink in sinks:
        if (result := sink.allocate(device)).is_floating_point():  # integers stay an assumed choice
            devices.of(device).lose_values(result)
    for lines, chunks in kinds:
        _cast_weights(lines, constants)
        with devices.of(device).repeated(chunks):
            _run_chunk(lines, constants)


def evaluate(wanted: Sequence[tuple[RowNode, int]], device: torch.device, chunk_size: ChunkSize | None) -> list[Tensor]:
    """Compute each node, given with its layout's `inner`, into flat memory that nothing else uses.

    Without a `chunk_size`, all rows are one chunk.
    """
    constants, taken = Constants(), set()

    def is_unowned(values: Tensor) -> bool:
        address = _compat.storage_address(values)
        is_free = address not in taken and address not in constants.storages()
        taken.add(address)
        return is_free

    fillings = [_Filling(node, inner, is_unowned) for node, inner in wanted]
    waiting: list[_Sink] = [*fillings]
    found: set[Total] = set()
    for sink in waiting:  # the list grows meanwhile
        new = [total for total in sink.node.totals() if total.terms is not None and total not in found]
        found.update(new)
        waiting += map(_Summing, new)
    with computing(device):
        while waiting:
            ready = collections.defaultdict(list)
            for sink in waiting:
                if all(total.terms is None for total in sink.node.totals()):
                    ready[sink.node.rows].append(sink)
            for count, sinks in ready.items():
                _run(sorted(sinks, key=lambda sink: sink.node.depth), count, device, chunk_size, constants)
                waiting = [sink for sink in waiting if sink not in sinks]
    return [filling.memory for filling in fillings]
