"""The short way for a block that holds only constants, weights and submodules, and whose forward changes none.

Such a block needs no blueprint: copies of its tables are one, and if they still match, the replay needs no loan.
"""

import weakref
from collections import OrderedDict
from itertools import chain
from typing import Any

from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.engine import survey
from ckptwrap.engine.blueprint import Build, Node, lend

_MOST_PARTS = 64  # also ends the walk of a module that contains itself


class Quiet(Node):
    __slots__ = ("_cls", "_copies", "_hooks", "_live", "_root", "weights")

    def __init__(self, module: nn.Module, live: list[dict], hooks: list[dict], weights: list) -> None:
        self._root, self._cls = weakref.ref(module), type(module)
        self._copies = [*map(dict.copy, live)]  # per part: attributes, parameters, submodules
        self._live, self._hooks = live[1:], hooks  # not the root's attributes, where a caller may store a result
        self.weights: list[tuple[str, Tensor, int, bool]] = weights  # with version and requires_grad

    def is_untouched(self) -> bool:
        if (module := self._root()) is None or any(self._hooks):
            return False
        try:
            return [module.__dict__, *self._live] == self._copies
        except (RuntimeError, TypeError, ValueError):  # a tensor or an array has taken something's place
            return False

    def changed_weight(self) -> str | None:
        for name, weight, version, _ in self.weights:
            if _compat.version(weight) != version:
                return name
        return None

    def make(self, build: Build) -> Any:
        others = {}
        for _, weight, _, requires_grad in self.weights:
            if weight.requires_grad is not requires_grad:
                others[id(weight)] = other = nn.Parameter(weight.detach(), requires_grad)
                other.__dict__.update(weight.__dict__)
        module = self._root()
        # Equal tables may still list the submodules in another order.
        if not others and self.is_untouched() and [*chain(*self._live[1::3])] == [*chain(*self._copies[2::3])]:
            build.callback(self._put_back, module)
            return module
        parts = [object.__new__(self._cls) if module is None else module]
        for index, part in enumerate(parts):
            attributes, weights, children = self._copies[3 * index : 3 * index + 3]
            parts += [child for child in children.values() if child is not None]
            weights = {name: others.get(id(weight), weight) for name, weight in weights.items()}
            tables = zip(_compat.MODULE_TABLES, (weights, {}, children.copy()))
            lend(part, {**attributes, **dict(tables), **{name: OrderedDict() for name in _compat.HOOK_TABLES}}, build)
        return parts[0]

    def _put_back(self, module: nn.Module) -> None:
        if self.is_untouched():
            return
        for table in self._hooks:
            table.clear()
        for table, earlier in zip([module.__dict__, *self._live], self._copies):
            for name in table.keys() - earlier.keys():
                del table[name]
            table.update(earlier)


def snapshot(module: nn.Module, devices: dict) -> Quiet | None:
    """None if the block holds anything else. Adds its weights' devices to `devices`."""
    parts, live, empty, weights = [module], [], [], []  # type: ignore[var-annotated]
    for part in parts:
        if part is None:
            continue
        state = part.__dict__
        own, buffers, children = _compat.module_tables(state)
        live += state, own, children
        empty += buffers, *_compat.hook_tables(state)
        parts += children.values()
        for name in state.keys() - _compat.MODULE_INTERNALS:
            if type(state[name]) not in survey.ATOMS and not survey.is_constant(state[name]):
                return None
        for name, weight in own.items():
            if type(weight) is nn.Parameter:
                weights.append((name, weight, _compat.version(weight), weight.requires_grad))
                devices[weight.device] = None
            elif weight is not None:
                return None
        if len(parts) > _MOST_PARTS:
            return None
    return None if any(empty) else Quiet(module, live, empty, weights)
