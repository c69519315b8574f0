"""How long an operator keeps its device busy."""

import time
from collections.abc import Callable
from typing import Any

import torch

from ckptwrap import contexts

_SHORTEST_KERNEL_SECONDS = 2e-6
_WITH_STREAM_QUERIES = ("cuda", "xpu")  # MPS has none, for one


def timed(device: torch.device, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Callable[[], float]]:
    """The result, and a function that tells the seconds once the device has caught up."""
    if (dry_run := contexts.state.dry_run) is not None:
        start, result = dry_run.seconds, func(*args, **kwargs)
        predicted = dry_run.seconds - start
        return result, lambda: predicted
    if device.type not in _WITH_STREAM_QUERIES:
        _wait_for(device)
        start = time.perf_counter()
        result = func(*args, **kwargs)
        _wait_for(device)
        seconds = time.perf_counter() - start
        return result, lambda: seconds
    before, after = (torch.Event(device, enable_timing=True) for _ in range(2))
    stream = torch.accelerator.current_stream(device)
    is_idle = stream.query()  # then the events also span the wait for the host
    before.record(stream)
    start = time.perf_counter()
    result = func(*args, **kwargs)
    waited = time.perf_counter() - start if is_idle else 0.0
    after.record(stream)
    return result, lambda: max(before.elapsed_time(after) / 1000 - waited, _SHORTEST_KERNEL_SECONDS)


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
