"""Finds the `Device` behind a tensor."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ckptwrap.devices.cuda import Cuda
from ckptwrap.devices.interface import Device
from ckptwrap.devices.other import OtherAccelerator

CPU = torch.device("cpu")


class _StandIn(threading.local):
    """The device that this thread's CPU tensors belong to, if that is not the real CPU."""

    device: Device | None = None


_stand_in = _StandIn()


def of(device: torch.device) -> Device:
    """The device that holds the tensors which torch places on `device`."""
    if (stand_in := _stand_in.device) is not None and device.type == "cpu":
        return stand_in
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _real(device)


@functools.cache
def _real(device: torch.device) -> Device:
    return {"cpu": Device, "cuda": Cuda}.get(device.type, OtherAccelerator)(device)


@contextmanager
def standing_in(device: Device | None) -> Iterator[None]:
    """Have this thread's CPU tensors belong to `device`, or for None to the real CPU."""
    earlier, _stand_in.device = _stand_in.device, device
    try:
        yield
    finally:
        _stand_in.device = earlier
