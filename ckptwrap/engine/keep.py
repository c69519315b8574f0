"""Which operator results `keep=` means.

An operator is named by the submodule that calls it and its turn there, `mlp.up_proj:mm#0`, and one of several
results by a suffix, `norm:native_layer_norm#0.1`. No shape is involved, so a name outlives a change of batch size.
"""

import fnmatch
import functools
from collections.abc import Iterable

from torch import nn

from ckptwrap import _compat
from ckptwrap.blocks import suggest

KINDS = ("attention", "matmul", "convolution", "random")

Key = tuple[str, str, int]  # submodule, operator, turn


def name_of(key: Key) -> str:
    return "{}:{}#{}".format(*key)


def key_of(name: str) -> Key:
    path, _, rest = name.rpartition(":")
    operator, _, turn = rest.partition("#")
    return path, operator, int(turn)


def normalise(keep: str | Iterable[str], module: nn.Module) -> frozenset[str]:
    """Check a `keep` argument against the module."""
    entries = [keep] if isinstance(keep, str) or not isinstance(keep, Iterable) else list(keep)
    paths = [path for path, _ in module.named_modules()]
    for entry in entries:
        if not isinstance(entry, str):
            raise TypeError(f"keep takes a string or a collection of strings, not {type(entry).__name__}.")
        path = entry.partition(":")[0]
        if entry not in KINDS and not fnmatch.filter(paths, path):
            raise ValueError(
                f"keep={entry!r} is neither one of {', '.join(KINDS)} nor names a submodule of "
                f"{type(module).__name__}." + suggest(path, [*KINDS, *paths])
            )
    return frozenset(entries)


def survey_paths(module: nn.Module) -> dict[int, str] | None:
    """Each submodule's path by its id. None if the module does work whose operators cannot be recorded."""
    paths: dict[int, str] = {}
    pending = [("", module)]
    while pending:  # `named_modules`, without a generator per module
        path, part = pending.pop()
        if id(part) in paths:
            continue
        if (children := _compat.recordable_children(part, part is module)) is None:
            return None
        paths[id(part)] = path
        if children:
            prefix = path + "." if path else ""
            pending += [(prefix + name, child) for name, child in reversed(children.items()) if child is not None]
    return paths


class Policy:
    def __init__(self, entries: frozenset[str]) -> None:
        self._entries = entries
        self._patterns = [entry for entry in entries if ":" in entry and ("#" not in entry or "*" in entry)]
        for entry in entries:
            if ":" not in entry and entry not in KINDS:
                self._patterns += [f"{entry}:*", f"{entry}.*"]
        self._decided: dict[tuple[Key, int], bool] = {}
        self.names_modules = not entries.issubset(KINDS)
        self.wholly: dict[Key, bool] = {}  # what `keeps_all` has answered

    def keeps_all(self, key: Key, kind: str) -> bool:
        self.wholly[key] = decided = self.keeps(key, kind, -1)
        return decided

    def keeps(self, key: Key, kind: str, position: int) -> bool:
        decided = self._decided.get((key, position))
        if decided is None:
            name = name_of(key)
            decided = self._decided[key, position] = not self._entries.isdisjoint(
                (kind, name, f"{name}.{position}")
            ) or any(fnmatch.fnmatchcase(name, p) or fnmatch.fnmatchcase(name, f"{p}#*") for p in self._patterns)
        return decided


policy_for = functools.lru_cache(maxsize=256)(Policy)
