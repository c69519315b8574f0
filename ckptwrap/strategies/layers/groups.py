"""The parts of a torch model that a strategy chooses among: its blocks or, in a flat model, runs of its layers."""

import collections
import dataclasses
import math
from collections.abc import Callable, Iterator

from torch import nn

from ckptwrap.block_strategy import BlockStrategy
from ckptwrap.modules import routing
from ckptwrap.modules.blocks import find_blocks, is_callable
from ckptwrap.strategies.cuts import split_evenly
from ckptwrap.strategies.layers.memory_based import MeasuringWrapper
from ckptwrap.wrapper import Wrapper, wrapper_of

Named = tuple[str, nn.Module]
Wrappers = dict[nn.Module, Wrapper]

_PASSING_LAYERS = ("Identity", "Flatten", "Unflatten", "Dropout")


def is_leaf(module: nn.Module) -> bool:
    """Whether `module` is a single layer, which calls no submodules.

    MultiheadAttention is one, since it reads its child's weights without calling it. So is a parametrised layer.
    """
    if isinstance(module, nn.MultiheadAttention):
        return True
    is_container = isinstance(module, nn.Sequential) or not is_callable(module)
    return not is_container and all(name == "parametrizations" for name, _ in module.named_children())


def may_pass_input(layer: nn.Module) -> bool:
    """Whether the layer may return its input or a view of it. That is assumed of every class from outside torch.nn."""
    cls = type(layer)
    return not cls.__module__.startswith("torch.nn") or any(word in cls.__name__ for word in _PASSING_LAYERS)


def outermost(model: nn.Module, wanted: Callable[[nn.Module], bool]) -> Iterator[Named]:
    """Yield the wanted submodules that lie inside no other wanted one, in order. A shared one comes once per place."""
    inside = None
    for name, module in model.named_modules(remove_duplicate=False):
        if name and not (inside and name.startswith(inside)) and wanted(module):
            inside = f"{name}."
            yield name, module


def _is_free(module: nn.Module) -> bool:
    """Whether a strategy may wrap `module`. It may not wrap a chunked output head, which would lose its chunking."""
    return wrapper_of(module) is not None or isinstance(routing.behaviour_of(module), (MeasuringWrapper, type(None)))


def _leaf_count(module: nn.Module) -> int:
    return max(1, sum(1 for _ in outermost(module, is_leaf)))


def _blocks(model: nn.Module) -> set[nn.Module]:
    try:
        found = find_blocks(model).values()
    except ValueError:
        return set()
    # A long Sequential, such as VGG's `features`, is a flat model of its own.
    longest = max(8, math.isqrt(_leaf_count(model)))
    return {block for block in found if not (isinstance(block, nn.Sequential) and len(block) > longest)}


def layers_of(model: nn.Module) -> list[Named]:
    """The layers to form runs from: the blocks and the leaves listed between them, or all leaves without blocks."""
    blocks = _blocks(model)
    lists = (module for module in model.modules() if isinstance(module, (nn.Sequential, nn.ModuleList)))
    listed = {member for members in lists for member in members.children()}
    found = outermost(model, lambda module: module in blocks or is_leaf(module))
    return [
        (name, module)
        for name, module in found
        if _is_free(module) and (not blocks or module in blocks or module in listed)
    ]


def blocks_of(model: nn.Module) -> list[Named]:
    """The model's blocks, or an empty list if they are the smaller part of an otherwise flat model."""
    blocks = list(outermost(model, _blocks(model).__contains__))
    inside = sum(_leaf_count(block) for _, block in blocks)
    return blocks if inside >= len(layers_of(model)) - len(blocks) else []


def groups_of(model: nn.Module) -> list[Wrappers]:
    """The wrappers of each group: a block, or in a flat model a run of layers."""
    if blocks := blocks_of(model):
        return [{block: Wrapper(training_only=True, path=name)} for name, block in blocks]
    layers = layers_of(model)
    places = collections.Counter(module for _, module in layers)
    groups = []
    for run in split_evenly(layers):
        name, first = run[0]
        groups.append(chained(run, len(run)))
        if places[first] == 1:  # a shared layer would also break the runs at its other places
            groups[-1].update(chained([(name, first)], 1))
    return groups


def guarded(model: nn.Module, choices: list[Wrappers]) -> list[Wrappers]:
    """Copy the input of a layer such as `Identity` where `ReLU(inplace=True)` then overwrites it through the output."""
    exposed, overwrites = set(), False
    for _, leaf in reversed(list(outermost(model, is_leaf))):
        overwrites = overwrites and may_pass_input(leaf) and next(leaf.parameters(), None) is None
        overwrites = overwrites or getattr(leaf, "inplace", False) is True
        if overwrites:
            exposed.add(leaf)

    def guard(module: nn.Module, wrapper: Wrapper) -> Wrapper:
        leaves = [part for part in module.modules() if is_leaf(part)]
        if not (leaves and exposed.issuperset(leaves)):
            return wrapper
        return dataclasses.replace(wrapper, strategy=wrapper.strategy._replace(copy_inputs=True))

    return [{module: guard(module, wrapper) for module, wrapper in choice.items()} for choice in choices]


def chained(layers: list[Named], length: int) -> Wrappers:
    return {module: Wrapper(BlockStrategy(chain=length), name, training_only=True) for name, module in layers}
