"""Chains calls: a call drops an input that the previous call made, and replays that call to get the input back.

A run of k such calls holds one input, not k. It is a segment in the sense of Chen et al. (arXiv 1604.06174), made
without touching the loop that calls the modules.
"""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ckptwrap import _compat
from ckptwrap.snapshot import memory
from ckptwrap.snapshot.call import Snapshot
from ckptwrap.snapshot.tensors import CallInput


class Replayable(Protocol):
    """What a chain needs of a region."""

    link: "Link | None"

    def replay(self, linked: Tensor | None, *, to_the_end: bool) -> Any: ...


class Link(NamedTuple):
    """Says that one input of a call is an output of the previous call."""

    previous: Replayable
    position: int  # among the previous call's outputs
    node: CallInput
    length: int  # the number of calls in the chain, this call included


class _Output(NamedTuple):
    """A chained call's output, which the next call may drop."""

    region: Replayable
    position: int
    version: int
    weights: list[weakref.ref]


_registered = WeakIdKeyDictionary()


def chainable_outputs(result: Any) -> list:
    return list(result) if type(result) in (tuple, list) else [result]


def register_outputs(region: Replayable, result: Any, snapshot: Snapshot) -> None:
    """Let the next call drop any of these outputs."""
    if snapshot.is_sharded:
        return
    weights = [weakref.ref(t.untyped_storage()) for t in snapshot.shared if memory.is_dense(t) and t.numel()]
    for position, output in enumerate(chainable_outputs(result)):
        # A leaf outlives the step, and its entry would keep the region alive.
        if type(output) is Tensor and output.grad_fn is not None:
            _registered[output] = _Output(region, position, _compat.version(output), weights)


def find_link(inputs: dict[CallInput, Tensor], arguments: Iterable[Any], longest: int) -> Link | None:
    """Take out of `inputs` the input that the previous call can recompute, and return the link to that call."""
    for argument in arguments:
        if not isinstance(argument, Tensor) or (found := _registered.pop(argument, None)) is None:
            continue
        length = 2 if found.region.link is None else found.region.link.length + 1
        # FSDP has freed the previous call's weights, and will not gather them for this call's backward.
        resident = all((storage := reference()) is not None and storage.nbytes() for reference in found.weights)
        if length > longest or found.version != _compat.version(argument) or not resident:
            continue
        for node in inputs:
            if node.identity == id(argument):
                del inputs[node]
                node.recompute()
                return Link(found.region, found.position, node, length)
    return None


def replay(region: Replayable) -> None:
    """Replay `region`, after the calls that its input depends on."""
    links = []
    link = region.link
    while link is not None:
        links.append(link)
        link = link.previous.link
    linked = None
    for link in reversed(links):
        linked = chainable_outputs(link.previous.replay(linked, to_the_end=True))[link.position]
    region.replay(linked, to_the_end=False)
