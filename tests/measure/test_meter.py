import pytest
import torch

from benchmarks import yardstick
from ckptwrap import _compat
from ckptwrap.measure.meter import StorageMeter, meter_for

MIB = 2**20


class Allocator:
    """Serves each request from a block that is `slack` bytes larger."""

    def __init__(self, slack, counts=True):
        self.slack, self.counts = slack, counts
        self.allocations, self.requested, self.allocated = 0, [10 * MIB] * 2, [10 * MIB] * 2

    def change(self, nbytes):
        self.allocations += nbytes > 0
        for figures, size in ((self.requested, nbytes), (self.allocated, nbytes + self.slack * (-1) ** (nbytes < 0))):
            figures[0] += size
            figures[1] = max(figures)

    def take_stats(self, _):
        def pools(figures, shown=True):
            stats = {"current": figures[0] * shown, "peak": figures[1] * shown}
            figures[1] = figures[0]
            return {"all": stats, "small_pool": {"current": 0}}

        return {
            "active_bytes": {"all": {"current": self.allocated[0]}},
            "allocated_bytes": pools(self.allocated),
            "requested_bytes": pools(self.requested, self.counts),
            "allocation": {"all": {"allocated": self.allocations * self.counts}},
        }


@pytest.mark.parametrize(("repeatable", "counts", "slack"), [(False, True, 7), (True, True, 0), (True, False, 7)])
def test_the_meter_follows_the_allocator_also_below_its_start(monkeypatch, repeatable, counts, slack):
    allocator = Allocator(7, counts)
    monkeypatch.setattr(_compat, "take_allocator_stats", allocator.take_stats)
    meter = meter_for(torch.device("cuda", 0), repeatable=repeatable)
    for changes in ([3 * MIB, -3 * MIB], [-5 * MIB], [2 * MIB, -2 * MIB]):
        for nbytes in changes:
            allocator.change(nbytes)
        meter.mark()
    assert meter.peaks == [3 * MIB + slack, -5 * MIB - slack, -3 * MIB]
    assert meter.finish() == 3 * MIB + slack


@pytest.mark.parametrize("make_meter", [meter_for, StorageMeter])
def test_meters_see_a_kernels_own_scratch_memory(make_meter):
    convolution, x = torch.nn.Conv2d(16, 16, 3).requires_grad_(False), torch.randn(4, 16, 64, 64)
    meter = make_meter(torch.device("cpu"))
    with meter.running():
        output = convolution(x)
        meter.mark()
    assert meter.finish() == yardstick.peak_of(lambda: convolution(x)) > output.nbytes == meter.levels[0]


def test_on_an_accelerator_scratch_is_what_an_operator_requests_and_frees(monkeypatch):
    counts = {"current_bytes": 0, "peak_bytes": 100 * MIB, "total_bytes": 0, "failures": 0}
    monkeypatch.setattr(_compat, "allocator_counts", lambda _: _compat.allocator.AllocatorCounts(**counts))
    x, meter = torch.ones(MIB // 4), StorageMeter(torch.device("cpu"))

    def kernel(tensor, dim):  # its result, 2 MiB of scratch, and a workspace of 8 that stays
        counts["current_bytes"] += 9 * MIB
        counts["total_bytes"] += 11 * MIB
        return tensor.cumsum(dim)

    result = meter.run(torch.ops.aten.cumsum.default, (x, 0), {}, kernel)
    assert meter.finish() == result.nbytes + 2 * MIB
