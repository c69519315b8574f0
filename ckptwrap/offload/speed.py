"""How fast a tier is, for the planner."""

import functools
import math
import timeit
from collections.abc import Callable

import torch

from ckptwrap.offload.piece import room_on

from . import devices, store


def bandwidth(tier: str, device: torch.device | str) -> float:
    """Bytes per second between `device` and `tier`, averaged over both directions and measured once.

    It is infinite from the CPU to "cpu", where nothing moves.
    """
    device = torch.device(device)
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    return 1 / seconds if (seconds := _seconds_per_byte(tier, device)) else math.inf


@functools.cache
def _seconds_per_byte(tier: str, device: torch.device) -> float:
    interface = devices.interface_for(device)
    if interface is None:  # Such a device reaches its tier by way of the CPU.
        onward = _seconds_per_byte(tier, torch.device("cpu"))
        host = torch.zeros(2**19, dtype=torch.uint8, device="cpu")
        return onward + _best_seconds(lambda: host.to(device).to("cpu")) / (2 * len(host))
    if tier == "cpu" and not interface.has_streams:
        return 0.0
    data = interface.empty(2**24 if interface.has_streams else 2**20)
    with store.lock():
        copy = room_on(tier, interface, len(data))

    def round_trip() -> None:
        copy.write(data).finish()
        copy.read(data).finish()
        interface.host_wait(interface.record(interface.current()))

    return _best_seconds(round_trip) / (2 * len(data))


def _best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=5))
