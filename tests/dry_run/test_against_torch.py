"""With a GPU's kernels counted, the engine and the planner do as well as torch's checkpoint."""

import functools

import pytest
import torch
from torch import nn

import ckptwrap
from benchmarks import peers
from ckptwrap.block_strategy import BlockStrategy
from ckptwrap.dry_run import built
from ckptwrap.wrapper import Wrapper
from tests.planning.models import Net, step_for

pytestmark = pytest.mark.usefixtures("dry_kernels")


def peak_of_the_peer(build):
    return ckptwrap.estimate(build, gpu="H100", progress=False).alternatives[1].activations_bytes


@pytest.mark.parametrize("keep", [None, frozenset()], ids=["replayed", "recorded"])
def test_a_saved_tensor_is_freed_before_the_sum_for_a_bias_takes_its_scratch(keep, monkeypatch):
    def build():
        layers = (nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Linear(4096, 1024)) for _ in range(3))
        model, x = nn.Sequential(*layers).bfloat16(), torch.randn(25_000, 1024).bfloat16()
        return model, lambda: model(x).sum()

    theirs = peak_of_the_peer(build)
    monkeypatch.setattr(built, "_TorchCheckpoint", lambda: Wrapper(BlockStrategy(keep=keep)))
    assert peak_of_the_peer(build) <= theirs


def test_a_plan_replays_no_more_than_every_other_product_does_at_its_peak(monkeypatch):
    class EveryOther:
        def call(self, module, forward, args, kwargs):
            block = nn.Module()
            block.forward = functools.partial(forward, module)
            peers.selective([block], every=2)
            return block.forward(*args, **kwargs)

    def build():
        return (model := Net()), step_for(model)

    monkeypatch.setattr(built, "_TorchCheckpoint", EveryOther)
    plan = ckptwrap.estimate(build, peak_of_the_peer(build), gpu="H100", minimize="flops", progress=False).plan
    assert plan.replayed_flops <= 6 * 2 * 256 * 32 * 32  # each block's output projection
