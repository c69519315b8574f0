"""A dry run's count for shards, against FSDP2 on two ranks."""

import pytest
from torch.distributed.fsdp import fully_shard

import ckptwrap
from ckptwrap.snapshot.memory import local_bytes
from tests.distributed import jobs
from tests.distributed.harness import device
from tests.planning.models import Net, fit, step_for


def estimate_over_real(classes, length):
    def build():
        return (model := Net(8, 256, classes=classes)), step_for(model, length)

    result = ckptwrap.estimate(build, shards=2, optimizer="sgd", progress=False)
    model = build()[0].to(device())
    for unit in (*model.blocks, model):
        fully_shard(unit, mesh=jobs.mesh())
    real = fit(model, step_for(model, length), 1.0).peak_bytes + 2 * sum(map(local_bytes, model.parameters()))
    return (result.total_bytes - result.reserve_bytes) / real


@pytest.mark.parametrize(("classes", "length"), [(16, 256), (16384, 8)])
def test_gathered_weights_and_their_gradients_are_counted(pair, classes, length):
    # gloo takes buffers of its own, for a time that varies.
    assert pair.run(estimate_over_real, classes, length) == pytest.approx([1.05, 1.05], abs=0.15)
