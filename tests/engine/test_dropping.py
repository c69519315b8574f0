"""Kept results that are dropped after forward, as `autofit` does when memory runs short."""

import functools

import pytest
import torch
from torch import nn

from benchmarks import yardstick
from ckptwrap.block_strategy import BlockStrategy
from ckptwrap.engine.options import CallOptions
from ckptwrap.wrapper import Wrapper, wrap
from tests.planning.models import Net, assert_exact, peak, step_for


class Dropping:
    """Keeps results, and drops them as soon as `between` has run."""

    def __init__(self, keep, between=lambda: None):
        self.wrapper, self.between, self.freed = Wrapper(BlockStrategy(keep=keep)), between, 0

    def call(self, module, forward, args, kwargs):
        regions = []
        result = self.wrapper.run(
            module, forward, args, kwargs, CallOptions(on_saved=lambda _, own: regions.append(own))
        )
        self.between()
        self.freed += sum(region.drop_kept() for region in regions if region)
        return result


def net_with(behaviour):
    model = Net()
    for block in model.blocks:
        wrap(block, behaviour)
    return model


@pytest.mark.parametrize("autocast", [False, True])
def test_it_costs_and_holds_what_keeping_nothing_does(autocast):
    def step_in(model):
        return torch.autocast("cpu", enabled=autocast)(step_for(model, 32))

    dropping, nothing = net_with(Dropping(frozenset({"matmul", "attention"}))), net_with(Dropping(frozenset()))
    assert_exact(dropping, step_in)
    assert peak(dropping, step_in(dropping)) == pytest.approx(peak(nothing, step_in(nothing)), rel=0.1)
    assert yardstick.flops(step_in(dropping)) == yardstick.flops(step_in(nothing))


def test_a_result_stays_if_what_it_was_made_from_has_changed():
    block, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(4, 8)
    expected = torch.autograd.grad(block(x).sum(), block[0].weight)
    wrap(block, behaviour := Dropping(frozenset({"matmul"}), between=lambda: block[0].bias.detach().add_(1)))
    torch.testing.assert_close(torch.autograd.grad(block(x).sum(), block[0].weight), expected, rtol=0, atol=0)
    assert behaviour.freed == 0


def test_a_weight_whose_data_is_swapped_meanwhile_is_not_read():
    block, x = nn.Sequential(nn.Linear(8, 8), nn.GELU()), torch.randn(4, 8)
    expected, own = torch.autograd.grad(block(x).sum(), block[0].weight), block[0].bias.data
    swap = functools.partial(setattr, block[0].bias, "data")
    wrap(block, behaviour := Dropping(frozenset({"matmul"}), between=lambda: swap(torch.ones(8))))
    loss = block(x).sum()
    swap(own)
    torch.testing.assert_close(torch.autograd.grad(loss, block[0].weight), expected, rtol=0, atol=0)
    assert behaviour.freed
