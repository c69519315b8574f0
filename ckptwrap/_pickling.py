"""Pickles the objects that this package puts on a model, each as a call of `restore` with a tag and then its fields.

Such a pickle names none of our classes, so they can move and be renamed. What must stay is the name of `restore`, the
tags, and the fields. A new field needs a default.
"""

import copyreg
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T", bound=Callable[..., Any])

_by_tag: dict[str, Any] = {}
_tags: dict[Any, str] = {}


def restore(tag: str, *arguments: Any) -> Any:
    """Return a blank instance of the class with this tag, or the result of the function with this tag."""
    target: Any = tagged(tag)
    return target.__new__(target, *arguments) if isinstance(target, type) else target(*arguments)


def pickled_as(tag: str) -> Callable[[T], T]:
    """Give a tag to a class, whose instances then pickle by it, or to a function that builds an object."""

    def register(target: T) -> T:
        _by_tag[tag], _tags[target] = target, tag
        if isinstance(target, type):
            copyreg.pickle(target, _reduce)
        return target

    return register


def tag_of(target: Any) -> Any:
    """Return what stands for a class or function in a pickle: its tag, or the target itself if it has no tag."""
    return _tags.get(target, target)


def tagged(tag: Any) -> Any:
    """Return the class or function that a result of `tag_of` stands for."""
    if not isinstance(tag, str):
        return tag
    if tag not in _by_tag:
        raise ValueError(f"this pickle holds a {tag!r}, which this release of ckptwrap does not know. Upgrade.")
    return _by_tag[tag]


def _reduce(instance: Any) -> Any:
    _, (cls, *arguments), *rest = instance.__reduce_ex__(2)
    return restore, (_tags[cls], *arguments), *rest
