"""Tensor memory over time, by the best means that a device has."""

import warnings

import torch
from torch import nn

from ckptwrap import _compat, devices
from ckptwrap.measure.meter.allocator import AllocatorMeter, LogMeter
from ckptwrap.measure.meter.base import Meter
from ckptwrap.measure.meter.storages import StorageMeter

__all__ = ["Meter", "StorageMeter", "device_of", "meter_for"]


def device_of(model: nn.Module) -> torch.device:
    """The device that the step's memory is on: the accelerator that holds weights, or else the CPU."""
    if _compat.fake_mode_is_on() or any(map(_compat.is_fake, model.parameters())):
        raise ValueError(
            f"{type(model).__name__} is on fake tensors, whose memory cannot be measured. To plan without memory, give "
            "ckptwrap.estimate a function that builds the model, outside FakeTensorMode."
        )
    places = {parameter.device for parameter in model.parameters()} - {torch.device("cpu")}
    if len(places) > 1 or any(device.type == "meta" for device in places):
        names = ", ".join(sorted(map(str, places)))
        raise ValueError(f"a budget covers one real device, but this model is on {names}. Plan each part on its own.")
    return next(iter(places), torch.device("cpu"))


def meter_for(device: torch.device, *, repeatable: bool = False) -> Meter:
    """A new meter for a device. `repeatable` leaves out the allocator's slack, which depends on its cache."""
    if (own := devices.of(device).own_meter()) is not None:
        return own
    if device.type == "cpu":
        return StorageMeter(device) if _compat.profiler_is_running() else LogMeter()
    try:
        return AllocatorMeter(device, repeatable)
    except RuntimeError:  # as for MPS in older releases of torch
        if device.type == "cuda":
            raise
    warnings.warn(
        f"torch keeps no peak for {device}, so memory that a kernel takes inside is not counted.", stacklevel=2
    )
    return StorageMeter(device)
