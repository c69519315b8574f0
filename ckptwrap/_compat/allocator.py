"""The allocators' figures and settings. torch's older profiler is per thread, so it can run beside the user's."""

from typing import Any, NamedTuple

import torch
from torch.multiprocessing import reductions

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
    """Stop the log, and return the bytes allocated (positive) or freed (negative) in order, with None at marks."""
    _C._autograd._enable_record_function(True)
    threads = _C._autograd._disable_profiler_legacy()
    own = next(events for events in threads if any(event.name() == "__start_profile" for event in events))
    return [
        event.cpu_memory_usage() if kind == "memory_alloc" else None
        for event in own
        if (kind := event.kind()) == "memory_alloc" or (kind == "push" and event.name() == _MARK)
    ]


def take_allocator_stats(device: torch.device) -> dict[str, Any]:
    """Return an accelerator's statistics, and reset their peaks. The public function is slow, since it sorts them."""
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    if not _C._accelerator_isAllocatorInitialized():
        torch.empty(1, device=device)
    stats = _C._accelerator_getDeviceStats(index)
    _C._accelerator_resetPeakStats(index)
    return stats


class AllocatorCounts(NamedTuple):
    """What an accelerator's allocator has counted."""

    current_bytes: int
    peak_bytes: int  # since the user last reset it
    total_bytes: int  # the sum of all requests so far
    failures: int  # how many requests have failed for lack of memory


def allocator_counts(device: torch.device) -> Any:
    """Return the device's `AllocatorCounts`, or None if it keeps none. Nothing is reset."""
    if device.type == "cpu":
        return None
    try:
        stats = _C._accelerator_getDeviceStats(device.index or 0)
    except RuntimeError:  # as for MPS in older releases of torch
        return None
    allocated = stats["allocated_bytes"]["all"]
    total = stats["requested_bytes"]["all"]["allocated"] or allocated["allocated"]  # some count no requests
    return AllocatorCounts(allocated["current"], allocated["peak"], total, stats["num_ooms"])


def _settings_in_snapshot() -> str:
    """Read the allocator's settings as torch 2.11 allows: from a snapshot, which only the native allocator takes."""
    if torch.cuda.get_allocator_backend() != "native":
        return ""
    return torch.cuda.memory._snapshot()["allocator_settings"]["PYTORCH_CUDA_ALLOC_CONF"]


def allocator_settings() -> str:
    """The settings that the allocator was last given, by the environment or by a call. CUDA must be initialised."""
    return private("torch._C:_accelerator_getAllocatorSettings", _settings_in_snapshot)()


def shares_cuda_memory() -> bool:
    """Whether torch has sent a CUDA tensor to another process, or has received one.

    torch notes each such tensor under the driver's handle, as bytes. Host memory goes by a file's name or inode.
    """
    handles = (key[0] if isinstance(key, tuple) else key for key in [*reductions.shared_cache])
    return any(isinstance(handle, bytes) and not handle.startswith(b"/torch_") for handle in handles)
