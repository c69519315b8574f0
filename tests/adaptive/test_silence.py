"""Memory that appears in a settled loop, with nothing in the batch to announce it, is reported in that very step."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckptwrap
from ckptwrap import _compat
from ckptwrap.measure.meter import StorageMeter
from tests.adaptive.loops import assert_holds, run, with_backward
from tests.oracle import counted

BUDGET, SETTLED = 2 * 2**20, 6
POINTS = torch.ones(600, 32)


class Growing(nn.Module):
    """Its settings live in an object of their own, as in a model's configuration."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 128), nn.Linear(128, 32)
        self.config = types.SimpleNamespace(rounds=1, copies=1)

    def forward(self, x):
        hidden = self.up(x).repeat(self.config.copies, 1, 1)
        for _ in range(self.config.rounds):
            hidden = hidden.sin()
        return x + self.down(F.gelu(hidden.mean(0)))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(Growing() for _ in range(6)), nn.Linear(32, 4)
        self.logs_similarity = False

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        if self.logs_similarity:
            self.similarity = float((POINTS @ POINTS.T).mean())
        return self.head(x)


def loss_of(model):
    return model(torch.randn(256, 32)).square().mean()


def after(change):
    def step(model):
        change(model)
        return loss_of(model)

    return step


def before_backward(work):
    def step(model):
        loss = loss_of(model)
        work(model)
        return loss

    return step


CHANGES = {
    "more operators in the last block": after(lambda model: setattr(model.blocks[-1].config, "rounds", 12)),
    "larger tensors in the last block": after(lambda model: setattr(model.blocks[-1].config, "copies", 4)),
    "a metric in the head": after(lambda model: setattr(model, "logs_similarity", True)),
    "a metric": before_backward(lambda _: (POINTS @ POINTS.T).mean()),
    "a teacher": before_backward(torch.no_grad()(lambda model: model(torch.ones(700, 32)))),
}


def steps_of(works, budget=BUDGET):
    found = []
    for prepare in (lambda model: model, lambda model: ckptwrap.autofit(model, budget, minimize="flops")):
        torch.manual_seed(0)
        found.append(run(prepare(Stack()), map(with_backward, works)))
    assert [step.loss for step in found[0]] == [step.loss for step in found[1]]
    return found[1]


@pytest.mark.parametrize("change", CHANGES)
def test_the_first_such_step_is_reported_and_later_ones_fit(change):
    steps = steps_of([loss_of] * SETTLED + [CHANGES[change]] * 4, 2.6 * 2**20 if "last" in change else BUDGET)
    assert steps[SETTLED].peak > steps[SETTLED].status.budget_bytes
    assert steps[SETTLED].status.peak_bytes == pytest.approx(steps[SETTLED].peak, rel=0.1)
    assert_holds(steps, steps[-1].status.budget_bytes, may_pass=[SETTLED])


def test_a_metric_that_fits_changes_nothing():
    steps = steps_of([loss_of] * SETTLED + [before_backward(lambda _: (POINTS[:64] @ POINTS[:64].T).mean())] * 2)
    assert_holds(steps, BUDGET)
    assert steps[-1].status.plan == steps[SETTLED - 1].status.plan


def test_a_loss_that_a_dispatch_mode_would_round_otherwise_keeps_its_bits():
    def step(model):
        return loss_of(model) * torch.linalg.svdvals(torch.randn(64, 64) / 64).sum()

    assert_holds(steps_of([step] * SETTLED), BUDGET)


def test_a_long_tail_is_followed_less_often():
    model = ckptwrap.autofit(Stack(), BUDGET)
    step = before_backward(lambda _: [POINTS[0] + 1 for _ in range(256)])
    for _ in range(SETTLED):
        step(model).backward()
    with counted(StorageMeter, "__init__") as meters:
        for _ in range(12):
            step(model).backward()
    assert 2 <= len(meters) <= 4


@pytest.mark.parametrize(("earlier_peak", "is_followed"), [(BUDGET, False), (3 * BUDGET, True)])
def test_tails_are_followed_only_if_the_allocators_peak_would_not_show_an_overrun(
    earlier_peak, is_followed, monkeypatch
):
    model = ckptwrap.autofit(Stack(), BUDGET)
    for _ in range(SETTLED):
        loss_of(model).backward()
    counts = types.SimpleNamespace(current_bytes=10**6, peak_bytes=10**6 + earlier_peak, total_bytes=0, failures=0)
    monkeypatch.setattr(_compat, "allocator_counts", lambda _: counts)
    loss = loss_of(model)
    assert _compat.count_dispatch_modes() == is_followed
    loss.backward()
