"""Follows a call's tail: what runs after its last block and before backward, such as the head, the loss or a metric."""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ckptwrap import _compat
from ckptwrap.engine import operators
from ckptwrap.measure.meter import Meter
from ckptwrap.measure.meter.storages import CountingMode, plain_parts
from ckptwrap.snapshot import memory


class TailMeter(Meter):
    """A meter that is cheap enough for every step, since it counts only the new storages that operators return.

    It is on from its creation until `stop()`.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.operator_count = 0
        self._device, self._mode = device, CountingMode(self)
        self._live: dict[int, weakref.ref] = {}
        self._cleanup = ExitStack()
        self._cleanup.enter_context(_compat.spectra_hidden_from_modes.hold())
        self._mode.set_lowest(True)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], kernel: Callable[..., Any]) -> Any:
        self.operator_count += 1
        result, facts = kernel(*args, **kwargs), operators.facts_of(func)
        if facts.is_view or facts.name == "set_":
            return result
        inputs = {*map(_compat.storage_address, filter(memory.is_dense, memory.tensor_arguments(args, kwargs)))}
        for tensor in plain_parts(result):
            key = _compat.storage_address(tensor)
            if key not in inputs and key not in self._live and tensor.device == self._device:
                storage = tensor.untyped_storage()
                self._live[key] = weakref.ref(storage, functools.partial(self._on_death, key, storage.nbytes()))
                self.change(storage.nbytes())
        return result

    def _on_death(self, key: int, nbytes: int, _: weakref.ref) -> None:
        self._live.pop(key, None)
        self.change(-nbytes)

    def stop(self) -> None:
        """Its mode stays on the thread's stack, doing nothing, until that thread takes it off."""
        self._mode.stop()
        self._cleanup.close()
        self._live.clear()
