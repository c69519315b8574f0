"""One interface to a device, with the CPU, CUDA and a simulated card behind it."""

from ckptwrap.devices.interface import Device
from ckptwrap.devices.lookup import CPU, of, standing_in

__all__ = ["CPU", "Device", "of", "standing_in"]
