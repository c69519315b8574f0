"""Common GPUs: their memory and their rates."""

import difflib
import re
from typing import NamedTuple

import torch

_MIB, _GIGA, _TERA = 2**20, 1e9, 1e12


class Gpu(NamedTuple):
    """One card. Its memory is what `nvidia-smi` gives as the total, and its rates are the dense peaks in `source`."""

    name: str
    memory_bytes: int
    bytes_per_second: float
    half_flops: float  # per second, on tensor cores, summing in fp32
    float_flops: float
    link_bytes_per_second: float  # to the host, one way
    capability: int  # 80 is sm_80
    source: str

    def supports(self, dtype: torch.dtype) -> bool:
        """On its tensor cores."""
        return dtype != torch.bfloat16 or self.capability >= 80


def _gpu(name: str, mib: int, gb: float, half: float, single: float, pcie: int, capability: int, source: str) -> Gpu:
    link = 2 ** (pcie + 1) * _GIGA  # sixteen lanes
    return Gpu(name, mib * _MIB, gb * _GIGA, half * _TERA, single * _TERA, link, capability, f"NVIDIA {source}")


GPUS = (
    _gpu("T4", 15_360, 300, 65, 8.1, 3, 75, "T4 datasheet"),
    _gpu("V100-16GB", 16_384, 900, 125, 15.7, 3, 70, "V100 datasheet, SXM2"),
    _gpu("V100-32GB", 32_768, 900, 125, 15.7, 3, 70, "V100 datasheet, SXM2"),
    _gpu("A10", 22_731, 600, 125, 31.2, 4, 86, "A10 datasheet"),
    _gpu("A10G", 23_028, 600, 70, 35, 4, 86, "A10G datasheet"),
    _gpu("A40", 46_068, 696, 149.7, 37.4, 4, 86, "A40 datasheet"),
    _gpu("A100-40GB", 40_960, 1555, 312, 19.5, 4, 80, "A100 datasheet, SXM"),
    _gpu("A100-80GB", 81_920, 2039, 312, 19.5, 4, 80, "A100 datasheet, SXM"),
    _gpu("L4", 23_034, 300, 121, 30.3, 4, 89, "L4 datasheet"),
    _gpu("L40S", 46_068, 864, 362, 91.6, 4, 89, "L40S datasheet"),
    _gpu("H100", 81_559, 3350, 989, 67, 5, 90, "H100 datasheet, SXM"),
    _gpu("H200", 143_771, 4800, 989, 67, 5, 90, "H200 datasheet, SXM"),
    _gpu("B200", 183_359, 7700, 2250, 75, 5, 100, "Blackwell datasheet, HGX B200"),
    _gpu("RTX3090", 24_576, 936, 71, 35.6, 4, 86, "Ampere GA102 architecture whitepaper"),
    _gpu("RTXA6000", 49_140, 768, 154.8, 38.7, 4, 86, "Ampere GA102 architecture whitepaper"),
    _gpu("RTX4090", 24_564, 1008, 165.2, 82.6, 4, 89, "Ada architecture whitepaper"),
    _gpu("RTX5090", 32_607, 1792, 209.5, 104.8, 5, 120, "RTX Blackwell architecture whitepaper"),
)
_TYPICAL = "A100-80GB"


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|[\s_\-\u2010-\u2015]", "", name.lower())


def find(name: str) -> Gpu | None:
    """It may be written with its memory, as in "H100 80GB"."""
    for gpu in GPUS:
        sizes = (f"{round(gpu.memory_bytes * share / unit)}gb" for unit in (2**30, _GIGA) for share in (1, 0.94))
        if _plain(name) in {_plain(gpu.name) + size for size in ("", *sizes)}:
            return gpu
    return None


def named(name: str) -> Gpu:
    if (gpu := find(name)) is not None:
        return gpu
    names = {_plain(gpu.name): gpu.name for gpu in GPUS}
    near = [*(key for key in names if key.startswith(_plain(name))), *difflib.get_close_matches(_plain(name), names)]
    listed = ", ".join(names[key] for key in dict.fromkeys(near or names))
    raise ValueError(
        f"no GPU is called {name[:80]!r}. {'The nearest' if near else 'The known ones'} are {listed}. For any other, "
        "give its memory, such as '24GiB'."
    )


def of_size(name: str, memory_bytes: int) -> Gpu:
    return named(_TYPICAL)._replace(name=name, memory_bytes=memory_bytes, source=f"rates of an {_TYPICAL}")


def installed() -> Gpu | None:
    """This machine's."""
    if not torch.cuda.is_available():
        return None
    own = torch.cuda.get_device_properties(torch.cuda.current_device())
    like = next(filter(None, map(find, (own.name, *own.name.replace("-", " ").split()))), None)
    return (like or of_size("", 0))._replace(
        name=own.name, memory_bytes=own.total_memory, capability=10 * own.major + own.minor
    )
