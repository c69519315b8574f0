"""The room that an allocator's fragments take, and CUDA's expandable segments, which make that room small."""

import logging
import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

from ckptwrap import _compat

_logger = logging.getLogger("ckptwrap")

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads the first set
# These map the GPU's memory themselves and share it between processes. They look for the setting in the environment
# alone, so they could not guard against ours.
_OWN_POOLS = ("vllm", "sglang", "torch_memory_saver")
_ON, _OFF = "expandable_segments:True", "expandable_segments:False"


class Headroom(NamedTuple):
    """How much of a device a step can fill. Both conditions must hold."""

    usable_share: float  # of the memory that is free for the step
    reserved_per_byte: float  # for each byte in use, those held between steps included

    def usable_bytes(self, free_bytes: int, held_bytes: int) -> int:
        """The highest peak that fits in `free_bytes`, beside the `held_bytes` that stay in use. It may be negative."""
        whole = (free_bytes + held_bytes) / self.reserved_per_byte - held_bytes
        return math.floor(min(self.usable_share * free_bytes, whole))

    def needed_bytes(self, peak_bytes: int, held_bytes: int) -> int:
        """The free memory that a step with this peak needs: the inverse of `usable_bytes`."""
        whole = (peak_bytes + held_bytes) * self.reserved_per_byte - held_bytes
        return math.ceil(max(peak_bytes / self.usable_share, whole))


# On a card of 24 GB, expandable segments reserved 3 to 5% more than was allocated. Fixed ones ran out of memory when a
# step had filled 74% of what was free for it. docs/budgets.md has the measurements.
_HOST, _EXPANDABLE, _FIXED = Headroom(0.9, 1.0), Headroom(0.9, 1.05), Headroom(0.7, 1.05)


def headroom(*, is_gpu: bool, is_expandable: bool) -> Headroom:
    return _HOST if not is_gpu else _EXPANDABLE if is_expandable else _FIXED


def can_count_on_segments() -> bool:
    """Whether a step on an NVIDIA card would have expandable segments, judging by this process. It needs no GPU."""
    return obstacle_to_segments() is None


def obstacle_to_segments() -> str | None:
    """Why expandable segments are off and must stay so. None if they are on, or may be switched on."""
    in_environment = next((os.environ[name] for name in _VARIABLES if name in os.environ), "")
    in_force = _compat.allocator_settings() if torch.cuda.is_initialized() else in_environment
    if platform.system() == "Windows":
        return "torch has none on Windows"
    if torch.version.hip:
        return "they are not relied on under ROCm"
    backend = torch.cuda.get_allocator_backend() if torch.cuda.is_initialized() else _value_in(in_force, "backend")
    if backend not in (None, "native"):
        return f"the allocator's backend is {backend}"
    if _are_on(in_force):
        return None
    if "False" in (_value_in(text, "expandable_segments") for text in (in_force, in_environment)):
        return f"the allocator's settings say {_OFF}"
    if "microsoft" in platform.release().lower():
        return "they are not relied on under WSL"
    if library := next((name for name in _OWN_POOLS if sys.modules.get(name)), None):
        return f"{library} is loaded, and its memory pool does not work with them"
    if _compat.shares_cuda_memory():
        return "this process shares CUDA tensors with another"
    return None


def _value_in(settings: str, key: str) -> str | None:
    values = re.findall(rf"\b{key}\s*:\s*(\w+)", settings)
    return values[-1] if values else None


def _are_on(settings: str) -> bool:
    return _value_in(settings, "expandable_segments") == "True"


def switch_segments_on(device: torch.device) -> str | None:
    """Switch expandable segments on for the process, where that is safe. Returns why they are off, or None."""
    if device.type != "cuda":
        return f"{device.type} has none"
    if (obstacle := obstacle_to_segments()) or _are_on(settings := _compat.allocator_settings()):
        return obstacle
    if torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    # Each call resets some of the settings that it does not name, so the user's are named again.
    _compat.set_allocator_settings(f"{_ON},{settings}" if settings.strip() else _ON)
    try:
        # Some drivers cannot map memory. A stream has its own segments, so a new stream makes the allocator try.
        with torch.cuda.stream(torch.cuda.Stream(device)):
            torch.empty(1, device=device)
    except RuntimeError as error:
        _switch_off(settings)
        return f"the driver refused them ({str(error).strip().splitlines()[0]})"
    torch.cuda.empty_cache()  # or the step would go on splitting the fixed segments that are cached
    _logger.info("CUDA's allocator now uses expandable segments.")
    return None


def _switch_off(settings: str) -> None:
    _compat.set_allocator_settings(_OFF)
    _compat.set_allocator_settings(settings)  # they stay off, and later readers do not take that for the user's wish
    torch.cuda.empty_cache()


@contextmanager
def segments_on_trial(device: torch.device) -> Iterator[bool]:
    """Gives whether expandable segments are on, as they would be for a step now. Afterwards all is as it was."""
    if device.type != "cuda" or not can_count_on_segments():
        yield False
        return
    settings = _compat.allocator_settings()
    are_on = switch_segments_on(device) is None
    try:
        yield are_on
    finally:
        if are_on and not _are_on(settings):
            _switch_off(settings)
