"""The kernels that `torch.compile` would make of eager ones. A dry run never starts the compiler.

Products, attention and other packages' kernels stay as they are. The others are fused with their neighbours, and a
fused kernel costs the bytes that go in and out. Kernels whose results nothing reads are dropped.
"""

import collections
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

from ckptwrap.devices import rates
from ckptwrap.devices.rates import Kernel

# A storage, as a reference that dies with it, and the bytes of it that a kernel touches. None was made before the run.
Access = tuple[weakref.ref | None, int]


@dataclass(eq=False)
class _Node:
    """One eager call. Its `level` counts the unfused kernels on the longest path to it."""

    kernels: tuple[Kernel, ...]
    is_fusible: bool
    reads: list[tuple["_Contents", int]]
    level: int
    writes: list["_Contents"] = field(default_factory=list)
    fused_into: "_Node | None" = None

    def group(self) -> "_Node":
        node = self
        while node.fused_into is not None:
            node = node.fused_into
        return node


@dataclass(eq=False)
class _Contents:
    """What a storage holds between two writes."""

    storage: weakref.ref | None
    nbytes: int
    maker: _Node | None = None
    readers: list[_Node] = field(default_factory=list)


class CompiledGraph:
    """The eager kernels of one stretch of compiled code."""

    def __init__(self) -> None:
        self._nodes: list[_Node] = []
        self._latest: dict[int, _Contents] = {}  # by the id of a storage's reference

    def add(self, kernels: tuple[Kernel, ...], read: list[Access], written: list[Access]) -> None:
        reads = [(self._contents_of(storage, nbytes), nbytes) for storage, nbytes in read]
        is_fusible = all(not kernel.flops and kernel.kind is not rates.FUSED for kernel in kernels)
        level = max((contents.maker.level for contents, _ in reads if contents.maker), default=0) + (not is_fusible)
        self._nodes.append(node := _Node(kernels, is_fusible, reads, level))
        for storage, nbytes in written:
            node.writes.append(contents := _Contents(storage, nbytes, node))
            if storage is not None:
                self._latest[id(storage)] = contents

    def _contents_of(self, storage: weakref.ref | None, nbytes: int) -> _Contents:
        contents = _Contents(storage, nbytes)
        return contents if storage is None else self._latest.setdefault(id(storage), contents)

    def _outlives_the_graph(self, contents: _Contents) -> bool:
        storage = contents.storage
        return storage is None or (storage() is not None and self._latest[id(storage)] is contents)

    def compiled(self) -> Iterator[Kernel]:
        """Call this where the stretch ends, since the tensors that are alive then are the graph's outputs."""
        needed = []
        for node in reversed(self._nodes):
            if any(contents.readers or self._outlives_the_graph(contents) for contents in node.writes):
                needed.append(node)
                for contents, _ in node.reads:
                    contents.readers.append(node)
        for node in needed:
            for maker in (contents.maker for contents, _ in node.reads if node.is_fusible):
                if maker and maker.is_fusible and maker.level == node.level and maker.group() is not node.group():
                    maker.group().fused_into = node.group()
        groups = collections.defaultdict(list)
        for node in reversed(needed):
            groups[node.group()].append(node)
        for group, nodes in groups.items():
            yield from [self._fused(group, nodes)] if group.is_fusible else group.kernels

    def _fused(self, group: _Node, nodes: list[_Node]) -> Kernel:
        read = collections.Counter[_Contents]()
        for contents, nbytes in (access for node in nodes for access in node.reads):
            if contents.maker is None or contents.maker.group() is not group:
                read[contents] = min(read[contents] + nbytes, max(contents.nbytes, nbytes))
        written = sum(
            contents.nbytes
            for node in nodes
            for contents in node.writes
            if self._outlives_the_graph(contents) or any(reader.group() is not group for reader in contents.readers)
        )
        unfused = sum(kernel.moved_bytes for node in nodes for kernel in node.kernels)  # less, for a lookup in a table
        return Kernel(rates.COMPILED, min(read.total() + written, unfused))
