"""Every private or version-dependent call into torch, fairscale and the interpreter."""

import sys

from torch import nn


def is_fsdp2(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)
