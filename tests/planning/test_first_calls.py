"""A plan does not depend on whether the blocks have been called before."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import ckptwrap
from tests.planning.models import Block, Net, assert_exact, fit, floor_of, peak, step_for


class Clamped(Block):
    def forward(self, x):
        self.mlp[0].weight.data.renorm_(2, 0, 0.1)
        return super().forward(x)


class Masked(Block):
    def __init__(self, width):
        super().__init__(width)
        self.register_buffer("mask", torch.ones(1024, 1024).tril())

    def forward(self, x):
        return super().forward(x * self.mask[: x.shape[1], :1])


def assert_floor_is_accepted(model, length=128):
    floor = floor_of(model, step := step_for(model, length))
    assert floor_of(model, step) == floor
    fit(model, step, floor)
    assert peak(model, step) <= floor


@pytest.mark.parametrize("length", [16, 128])
def test_the_floor_of_blocks_that_write_their_weights(length):
    assert_floor_is_accepted(Net(width=128, block=Clamped), length)


def test_the_floor_of_blocks_that_draw_beside_another_thread():
    alone, beside = Net(), Net()
    floor = floor_of(alone, step_for(alone))
    with ThreadPoolExecutor(1) as loader:
        loader.submit(int).result()
        assert floor_of(beside, step_for(beside)) == floor
        assert_floor_is_accepted(Net())


def test_first_calls_with_large_buffers_have_the_peak_of_later_ones(device):
    model, fresh = Net(block=Masked).to(device), Net(block=Masked).to(device)
    plan = fit(model, step_for(model), 0.4, minimize="flops")
    assert fit(model, step_for(model), 0.4, minimize="flops") == plan
    ckptwrap.apply_checkpointing(model)
    ckptwrap.apply_checkpointing(fresh)
    assert peak(fresh, step_for(fresh)) <= 1.01 * peak(model, step_for(model))


class Forked(nn.Linear):
    """It computes more from its output, which the caller may overwrite since autograd has not saved it."""

    def __init__(self):
        super().__init__(64, 64)

    def forward(self, x):
        y = super().forward(x)
        return y, ((y + 1).sin() + 1).sin().sin().sum()


def test_no_result_is_kept_if_the_caller_overwrites_it():
    def step_of(model):
        def step():
            x, loss = torch.ones(512, 64), 0
            for layer in model:
                x, extra = layer(x)
                x, loss = x.add_(1), loss + extra
            return loss

        return step

    model = nn.ModuleList(Forked() for _ in range(6))
    plan = fit(model, step_of(model), 0.5, minimize="flops")
    assert peak(model, step_of(model)) <= plan.budget_bytes and "in place" in str(plan)
    assert_exact(model, step_of)


def test_a_lazy_module_is_refused_by_name():
    model = nn.Sequential(*(nn.LazyLinear(8) for _ in range(3)))
    with pytest.raises(ValueError, match="lazy module has no shape yet"):
        fit(model, lambda: model(torch.ones(8)).sum(), "1 MB")
