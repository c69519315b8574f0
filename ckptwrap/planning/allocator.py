"""The room that an allocator's fragments take, and CUDA's expandable segments, which make that room small."""

import logging
import math
import os
import platform
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import nn

from ckptwrap import _compat
from ckptwrap._pickling import pickled_as

_logger = logging.getLogger("ckptwrap")

_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")  # torch reads the first
# These map the GPU's memory themselves and share it between processes. They look for the setting in the environment
# alone, so they would not notice this package switching it on.
_OWN_POOLS = ("vllm", "sglang", "torch_memory_saver")
_OFF = "expandable_segments:False"


class Headroom(NamedTuple):
    """Two limits on how much of a device a step can fill, both of which must hold."""

    usable_share: float  # the share of the free memory that a step can use
    reserved_per_byte: float  # what the allocator reserves for each byte in use, also between steps

    def usable_bytes(self, free_bytes: int, held_bytes: int) -> int:
        """The highest peak that fits in `free_bytes`, beside the `held_bytes` that stay in use. It may be negative."""
        whole = (free_bytes + held_bytes) / self.reserved_per_byte - held_bytes
        return math.floor(min(self.usable_share * free_bytes, whole))

    def needed_bytes(self, peak_bytes: int, held_bytes: int) -> int:
        """The free memory that a step with this peak needs: the inverse of `usable_bytes`."""
        whole = (peak_bytes + held_bytes) * self.reserved_per_byte - held_bytes
        return math.ceil(max(peak_bytes / self.usable_share, whole))


# On a card of 24 GB, expandable segments reserved 3 to 5% more than was allocated. Fixed ones ran out of memory when a
# step had filled three quarters of what was free for it. docs/benchmarks.md has the measurements.
_HOST, _EXPANDABLE, _FIXED = Headroom(0.9, 1.0), Headroom(0.9, 1.05), Headroom(0.7, 1.05)


def headroom(*, is_gpu: bool, is_expandable: bool) -> Headroom:
    return _HOST if not is_gpu else _EXPANDABLE if is_expandable else _FIXED


def can_count_on_segments() -> bool:
    """Whether a step on an NVIDIA card would have expandable segments, judging by this process. It needs no GPU."""
    return obstacle_to_segments() is None


def obstacle_to_segments() -> str | None:
    """Say why expandable segments are off and must stay so. Returns None if they are on, or may be switched on."""
    if platform.system() == "Windows":
        return "torch has none on Windows"
    if torch.version.hip:
        return "they are not relied on under ROCm"
    in_environment = next((os.environ[name] for name in _VARIABLES if name in os.environ), "")
    in_force = _compat.allocator_settings() if torch.cuda.is_initialized() else in_environment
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


def segments_are_on(device: torch.device) -> bool:
    return device.type == "cuda" and can_count_on_segments() and _are_on(_compat.allocator_settings())


def switch_segments_on(device: torch.device) -> str | None:
    """Switch expandable segments on until the last model is unwrapped, if safe. Returns why they are off, or None."""
    with ExitStack() as stack:
        if (obstacle := _switch_on(device, stack, patch := _compat.expandable_segments())) is None and patch.change:
            _compat.in_use(patch)
    return obstacle


@contextmanager
def segments_on_trial(device: torch.device) -> Iterator[str | None]:
    """Switch expandable segments on as a first step would now, and back afterwards. Gives why they are off, or None."""
    with ExitStack() as stack:
        yield _switch_on(device, stack, _compat.expandable_segments())


def _switch_on(device: torch.device, stack: ExitStack, patch: _compat.Patch) -> str | None:
    """Hold `patch` on `stack` if expandable segments are off and safe. Returns why they stay off, or None."""
    if device.type != "cuda":
        return f"{device.type} has none"
    if (obstacle := obstacle_to_segments()) or _are_on(_compat.allocator_settings()):
        return obstacle
    if torch.cuda.is_current_stream_capturing():
        return "a CUDA graph is being captured"
    stack.callback(torch.cuda.empty_cache)
    stack.enter_context(patch.hold())
    try:
        # Some drivers cannot map memory. A stream has its own segments, so a new stream makes the allocator try.
        with torch.cuda.stream(torch.cuda.Stream(device)):
            torch.empty(1, device=device)
    except RuntimeError as error:
        stack.close()
        return f"the driver refused them ({' '.join(str(error).split())[:100]})"
    torch.cuda.empty_cache()  # or the step would go on splitting the fixed segments that are cached
    _logger.info("CUDA's allocator now uses expandable segments.")
    return None


def notes_on(obstacle: str | None, device: torch.device) -> tuple[str, ...]:
    """Return the note, if any, for a plan that was made on this device without expandable segments."""
    is_missed = obstacle is not None and device.type == "cuda"
    return (f"It was made without expandable segments in CUDA's allocator, since {obstacle}.",) * is_missed


@pickled_as("segments switch")
class SegmentsSwitch:
    """Switches expandable segments on at a plan's first step, by when a trainer has loaded all that it will use."""

    def __init__(self, is_counted_on: bool) -> None:
        self.is_counted_on = is_counted_on
        self.is_due, self._has_warned = True, False

    def __getstate__(self) -> dict[str, bool]:
        return {"is_counted_on": self.is_counted_on}

    def __setstate__(self, state: dict[str, bool]) -> None:
        SegmentsSwitch.__init__(self, **state)

    def before_step(self, module: nn.Module) -> None:
        if self.is_due and torch.cuda.is_initialized():
            self.is_due = False
            if (device := cuda_device_of(module)) is not None:
                self.warn_of(switch_segments_on(device))

    def warn_of(self, obstacle: str | None) -> None:
        if obstacle is not None and self.is_counted_on and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"this plan counts on expandable segments in CUDA's allocator, but they stay off, since {obstacle}. "
                "Without them the allocator can need a quarter more memory, so the plan may run out. Call fit or "
                "estimate again in this set-up, where budget='auto' leaves that room.",
                stacklevel=3,
            )


@_compat.run_while_compiling
def switch_while_compiling(is_counted_on: bool) -> None:
    """Switch segments on for a model inside a caller's graph, whose Python runs only while the compiler traces it."""
    if torch.cuda.is_initialized():
        SegmentsSwitch(is_counted_on).warn_of(switch_segments_on(torch.device("cuda")))


def cuda_device_of(module: nn.Module) -> torch.device | None:
    return next((weight.device for weight in module.parameters() if weight.is_cuda), None)
