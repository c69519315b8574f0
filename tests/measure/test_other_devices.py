"""Devices that lack what CUDA has. Apple's MPS cannot query a stream, and in older releases keeps no peak."""

import pytest
import torch

from ckptwrap import _compat, devices
from ckptwrap.measure.meter import meter_for

MPS = torch.device("mps", 0)


def test_an_operator_is_timed_by_waiting_for_the_device(monkeypatch):
    events = []
    monkeypatch.setattr(torch.accelerator, "synchronize", events.append)
    _, seconds = devices.of(MPS).timed(events.append, ("operator",), {})
    assert events == [MPS, "operator", MPS] and seconds() >= 0


def test_without_the_allocators_figures_storages_are_counted(monkeypatch):
    def refuse(_):
        raise RuntimeError("not a DeviceAllocator")

    monkeypatch.setattr(_compat, "take_allocator_stats", refuse)
    with pytest.warns(UserWarning, match="keeps no peak for mps"):
        meter = meter_for(MPS)
    with meter.running():
        torch.ones(1000)  # on another device
    assert meter.finish() == 0
    with pytest.raises(RuntimeError, match="DeviceAllocator"):
        meter_for(torch.device("cuda", 0))
