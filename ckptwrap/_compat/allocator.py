"""The allocators' figures. torch's older profiler is per thread, so it can run beside one of the user's."""

from typing import Any

import torch

from ckptwrap._compat.binding import private

_C: Any = torch._C

profiler_is_running = private("torch.autograd:_profiler_enabled")
_MARK = "ckptwrap mark"


def start_allocation_log() -> None:
    profiler = _C._profiler
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, False, True, False, False, False, profiler._ExperimentalConfig()
    )
    _C._autograd._enable_profiler_legacy(config)
    _C._autograd._enable_record_function(False)  # operators would make nine tenths of the events


def mark_allocation_log() -> None:
    autograd = _C._autograd
    autograd._enable_record_function(True)
    autograd._record_function_with_args_exit(autograd._record_function_with_args_enter(_MARK))
    autograd._enable_record_function(False)


def finish_allocation_log() -> list[int | None]:
    """Bytes allocated (positive) or freed (negative) in order, with None for each mark."""
    _C._autograd._enable_record_function(True)
    threads = _C._autograd._disable_profiler_legacy()
    own = next(events for events in threads if any(event.name() == "__start_profile" for event in events))
    return [
        event.cpu_memory_usage() if kind == "memory_alloc" else None
        for event in own
        if (kind := event.kind()) == "memory_alloc" or (kind == "push" and event.name() == _MARK)
    ]


def take_allocator_stats(device: torch.device) -> dict[str, Any]:
    """An accelerator's figures, whose peaks then start anew. The public function is slow: it sorts them."""
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    if not _C._accelerator_isAllocatorInitialized():
        torch.empty(1, device=device)
    stats = _C._accelerator_getDeviceStats(index)
    _C._accelerator_resetPeakStats(index)
    return stats
