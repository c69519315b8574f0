"""Everything that offload asks of a device: streams, events, copies and memory.

The rest of the package touches a device only through a `DeviceInterface`, so tests can swap in a simulated one.
"""

import functools
from typing import Any

import torch
from torch import Tensor


class DeviceInterface:
    """The CPU's interface, where work is done when the call returns, and the base of the others."""

    has_streams = False
    outbound: Any = None  # One stream per direction, so that reloads never queue behind copies out.
    inbound: Any = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def current(self) -> Any:
        """The stream that this thread computes on right now."""

    def record(self, stream: Any) -> Any:
        """An event after all the work queued on `stream` so far."""

    def wait(self, stream: Any, event: Any) -> None:
        """Hold back later work on `stream` until `event`. The host goes on."""

    def host_wait(self, event: Any) -> None:
        """Block this thread until `event`."""

    def record_stream(self, tensor: Tensor, stream: Any) -> None:
        """Keep the memory of `tensor` from being reissued while `stream`, which does not own it, uses it."""

    def is_capturing(self) -> bool:
        return False

    def copy(self, stream: Any, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def empty(self, nbytes: int) -> Tensor:
        """Device memory, owned by the current stream."""
        with torch.inference_mode(False):  # It may be written to after the caller's mode has ended.
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def pin(self, nbytes: int) -> Tensor:
        """Host memory that the streams can copy to and from."""
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=self.device.type == "cuda")


class CudaInterface(DeviceInterface):
    """One CUDA device, with a side stream for each direction."""

    has_streams = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.outbound, self.inbound = torch.cuda.Stream(device), torch.cuda.Stream(device)

    def current(self) -> Any:
        return torch.cuda.current_stream(self.device)

    def record(self, stream: Any) -> Any:
        return stream.record_event()

    def wait(self, stream: Any, event: Any) -> None:
        stream.wait_event(event)

    def host_wait(self, event: Any) -> None:
        event.synchronize()

    def record_stream(self, tensor: Tensor, stream: Any) -> None:
        tensor.record_stream(stream)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def copy(self, stream: Any, target: Tensor, source: Tensor) -> None:
        # Device first: else the disk worker's thread would open a context on device 0.
        with torch.cuda.device(self.device), torch.cuda.stream(stream):
            target.copy_(source, non_blocking=True)


@functools.cache
def interface_for(device: torch.device) -> DeviceInterface | None:
    """The interface of a CPU or CUDA device. Other devices have none, and are copied from with a plain `to`."""
    kind = {"cpu": DeviceInterface, "cuda": CudaInterface}.get(device.type)
    return kind(device) if kind else None
