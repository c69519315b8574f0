"""Any other accelerator, such as Apple's MPS."""

import torch

from ckptwrap.devices.interface import Device


class OtherAccelerator(Device):
    """An accelerator whose streams are not used. It is timed by waiting for it, and offloads by a plain `to`."""

    is_accelerator = True
    is_addressable = False

    def synchronize(self) -> None:
        if self.device.type != "meta":
            torch.accelerator.synchronize(self.device)
