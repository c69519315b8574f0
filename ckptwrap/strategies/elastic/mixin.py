"""Elastic memory: how many blocks are checkpointed follows each batch's size. The interface is TRELLIS's."""

import functools
import math
import numbers
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ckptwrap import _compat, contexts
from ckptwrap.modules import routing
from ckptwrap.modules.blocks import is_callable
from ckptwrap.strategies.elastic.controller import LinearMemoryController
from ckptwrap.wrapper import Wrapper, wrapper_of


class _Running(threading.local):
    """The ids of the elastic modules whose forward this thread is in."""

    modules: frozenset[int] = frozenset()


_running = _Running()


class ElasticModuleMixin:
    """Lets a controller choose, for each training forward, how many of a module's `self.blocks` are checkpointed.

    Example:
        >>> class Net(ElasticModuleMixin, nn.Module):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.GELU()) for _ in range(4)))
        ...     def forward(self, x):
        ...         return self.blocks(x)
        >>> with Net().with_mem_ratio(0.6) as exact:
        ...     exact
        0.5
    """

    _memory_controller: Any = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # A `forward` on the mixin would hide the model's signature, and a subclass's own would bypass it.
        super().__init_subclass__(**kwargs)
        forward = getattr(cls, "forward", nn.Module.forward)
        if forward is not nn.Module.forward and getattr(forward, "_ckptwrap_elastic", None) is not forward:
            cls.forward = _elastic(forward)  # type: ignore[attr-defined]

    def register_memory_controller(self, memory_controller: Any) -> None:
        """Use a `LinearMemoryController`, or any object with `get_mem_ratio` and `update_run_states`. None stops."""
        if isinstance(memory_controller, LinearMemoryController):
            _blocks_of(self)
            memory_controller.follow(self)  # type: ignore[arg-type]
        elif memory_controller is not None and not all(
            hasattr(memory_controller, name) for name in ("get_mem_ratio", "update_run_states")
        ):
            raise TypeError(f"expected a LinearMemoryController, not {type(memory_controller).__name__}.")
        self._memory_controller = memory_controller

    def _get_input_size(self, *args: Any, **kwargs: Any) -> float:
        """Return the first tensor argument's size: `feats.shape[0]` if it is sparse, or else its element count."""
        for value in _compat.tree_leaves((args, kwargs)):
            if isinstance(getattr(value, "feats", None), torch.Tensor):
                return value.feats.shape[0]
            if isinstance(value, torch.Tensor):
                return value.numel()
        raise TypeError(f"{type(self).__name__} was called without a tensor. Override `_get_input_size`.")

    @contextmanager
    def with_mem_ratio(self, mem_ratio: float = 1.0) -> Iterator[float]:
        """Checkpoint the first k = min(ceil((1-r)·n)+1, n) of n blocks, or none at r=1. Yields 1-(k-1)/n, or 1.

        A block's own `use_checkpoint` flag is used if it has one. Backward may run after the context has ended.
        """
        if not isinstance(mem_ratio, numbers.Real) or isinstance(mem_ratio, bool):
            raise TypeError(f"mem_ratio must be a number, not {type(mem_ratio).__name__}.")
        if not 0 <= float(mem_ratio) <= 1:
            raise ValueError(f"mem_ratio must be from 0 to 1, not {mem_ratio!r}.")
        blocks = _blocks_of(self)
        count = _count(float(mem_ratio), len(blocks))
        with ExitStack() as stack:
            # Backwards, so that a block listed twice is checkpointed if either place is.
            for index, block in reversed(list(enumerate(blocks))):
                wrapper = None
                if hasattr(block, "use_checkpoint"):
                    stack.callback(setattr, block, "use_checkpoint", block.use_checkpoint)
                    block.use_checkpoint = index < count
                elif index < count:
                    wrapper = wrapper_of(block) or Wrapper(path=f"blocks.{index}")
                stack.enter_context(routing.attached([(block, wrapper)]))
            yield 1 - (count - 1) / len(blocks) if count else 1.0


def _count(ratio: float, total: int) -> int:
    return 0 if ratio == 1 else min(math.ceil((1 - ratio) * total) + 1, total)


def _threshold(index: int, total: int) -> float:
    """The least ratio that leaves this block unwrapped, nudged up so that `_count` cannot round the other way."""
    return min(1 - (index - 1) / total + 1e-9, 1.0)


def _blocks_of(module: Any) -> list[nn.Module]:
    listed = getattr(module, "blocks", None)
    if isinstance(listed, nn.ModuleDict):
        listed = list(listed.values())
    if not isinstance(listed, (nn.ModuleList, nn.Sequential, list, tuple)):
        raise TypeError(f"{type(module).__name__} needs `self.blocks`, a list of modules, to be elastic.")
    for block in listed:
        if not (isinstance(block, nn.Module) and is_callable(block)):
            raise TypeError(f"`blocks` of {type(module).__name__} holds a {type(block).__name__}, with no forward.")
    return [_compat.inside_fsdp_wrapper(block) for block in listed]


def _elastic(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def elastic_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._memory_controller is None or not (self.training and torch.is_grad_enabled()):
            return forward(self, *args, **kwargs)
        if id(self) in (outer := _running.modules):  # through `super().forward`
            return forward(self, *args, **kwargs)
        _running.modules = outer | {id(self)}
        try:
            return _controlled(self, self._get_input_size(*args, **kwargs), lambda: forward(self, *args, **kwargs))
        finally:
            _running.modules = outer

    elastic_forward._ckptwrap_elastic = elastic_forward  # type: ignore[attr-defined]
    return elastic_forward


def _controlled(module: Any, size: float, forward: Callable[[], Any]) -> Any:
    controller = module._memory_controller
    if not isinstance(controller, LinearMemoryController):
        with module.with_mem_ratio(controller.get_mem_ratio(size)) as exact:
            output = forward()
        controller.update_run_states(size, exact)
        return output
    ratio, step = controller.begin_forward(module, size)
    with module.with_mem_ratio(ratio) as exact:
        if step is None or contexts.is_recomputing():
            return forward()
        blocks = _blocks_of(module)
        thresholds = [_threshold(index, len(blocks)) for index in range(_count(ratio, len(blocks)))]
        with step.forward(module, blocks, thresholds, size):
            output = forward()
    step.exact_ratio = exact
    step.watch_output(output)
    return output
