"""Settings that a forward reads from its thread or process, noted so that a replay can run under the same ones."""

import functools
import operator
from collections.abc import Sequence

import torch

from ckptwrap import _compat
from ckptwrap._compat import Setting

_call = getattr(operator, "call", lambda read: read())  # new in Python 3.11


class Settings:
    """A fixed list of settings, read and written together."""

    def __init__(self, settings: Sequence[Setting]) -> None:
        self._readers = [read for read, _ in settings]
        self._writers = [write for _, write in settings]

    def read(self) -> list:
        return [*map(_call, self._readers)]

    def write(self, wanted: list) -> list:
        """Put `wanted` in force and return what was. Some are process-wide, so equal ones are left alone."""
        current = self.read()
        if current != wanted:
            for write, old, new in zip(self._writers, current, wanted):
                if old != new:
                    write(new)
        return current


def _autocast(device_type: str) -> list[Setting]:
    pairs = (
        (torch.is_autocast_enabled, torch.set_autocast_enabled),
        (torch.get_autocast_dtype, torch.set_autocast_dtype),
    )
    return [(functools.partial(read, device_type), functools.partial(write, device_type)) for read, write in pairs]


def _select_gpu(index: int | None) -> None:
    if index is not None:
        torch.cuda.set_device(index)


_OF_ELEMENTWISE: list[Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),  # it changes the order of sums
    _compat.ONEDNN_ENABLED,  # GELU has a kernel there
]


def _of_kernels() -> list[Setting]:
    return [*_OF_ELEMENTWISE, *_compat.kernel_settings()]


def _of_forward() -> list[Setting]:
    settings: list[Setting] = [
        *_of_kernels(),
        *_compat.routing_settings(),
        *_autocast("cpu"),
        (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        (_compat.fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    ]
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        settings += _autocast(accelerator.type)
    if torch.backends.cuda.is_built():
        settings.append((lambda: torch.cuda.current_device() if torch.cuda.is_initialized() else None, _select_gpu))
    return settings


OF_ELEMENTWISE = Settings(_OF_ELEMENTWISE)  # the first few of OF_KERNELS
OF_KERNELS = Settings(_of_kernels())
OF_FORWARD = Settings(_of_forward())
