"""Room for an accelerator's allocator, which serves a large tensor from a cached block that may be a little larger.

How much larger depends on what it has cached, so a step's peak drifts. With n large tensors held, the benchmark's
workloads drifted by about the root of n times `LARGE_BYTES`, and their whole slack was up to three times that.
"""

import math
from collections.abc import Mapping

from ckptwrap.measure.trace import Trace
from ckptwrap.planning.model import footprint

LARGE_BYTES = 2**20  # a tensor above this size may get up to this much more
PER_DRIFT = 3


def typical_large_bytes(trace: Trace) -> int:
    """The mean size of the large tensors that blocks hold. It is zero on the CPU, whose allocator is exact."""
    if not trace.host.is_queued:
        return 0
    sizes = [call.results[index].nbytes for call in trace.calls for index in footprint.releases(call)]
    large = [size for size in sizes if size > LARGE_BYTES]
    return sum(large) // max(len(large), 1)


def slack_bytes(held_bytes: Mapping[str, int], typical_bytes: int) -> int:
    """The room to leave for the allocator, if each block holds its input and its `held_bytes`."""
    if not typical_bytes:
        return 0
    tensors = len(held_bytes) + sum(held_bytes.values()) / max(typical_bytes, LARGE_BYTES)
    return int(LARGE_BYTES * min(tensors, PER_DRIFT * math.sqrt(tensors)))
