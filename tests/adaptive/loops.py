"""Runs one loop unwrapped, under torch's checkpoint, and under autofit, with each step measured from outside."""

import copy
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import ckptwrap
from benchmarks import peers, yardstick
from tests.planning.models import Net


class Measured(NamedTuple):
    peak: int
    loss: float
    warnings: list
    status: object


def measure(model, work):
    """`work` runs forward and backward, and returns the loss. An update follows, so a wrong gradient shows."""
    losses = []
    yardstick.allocate_gradients(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peak = yardstick.peak_of(lambda: losses.append(work().item()))
    with torch.no_grad():
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.sub_(weight.grad, alpha=0.01)
    is_ours = any(type(vars(part).get("_ckptwrap")).__name__ == "Autofit" for part in model.modules())
    said = [str(each.message) for each in caught if each.category is UserWarning]
    return Measured(peak, losses[0], said, ckptwrap.status(model) if is_ours else None)


def with_backward(step):
    def work(model):
        loss = step(model)
        loss.backward()
        return loss

    return work


def run(model, works):
    torch.manual_seed(1)
    return [measure(model, lambda work=work: work(model)) for work in works]


def blocks_of(model):
    return list(max((part for part in model.modules() if isinstance(part, nn.ModuleList)), key=len))


def compare(model, works, *, share=0.5, given=lambda model: model, tolerance=0, **options):
    """autofit's steps and budget, which is a little above the peak with `share` of the blocks checkpointed."""
    plain, peer, ours = (copy.deepcopy(model) for _ in range(3))
    peers.whole_blocks(blocks_of(peer), share)
    budget, expected = int(1.05 * max(step.peak for step in run(peer, works))), run(plain, works)
    assert max(step.peak for step in expected) > budget
    ckptwrap.autofit(given(ours), budget, minimize="flops", **options)
    steps = run(ours, works)
    torch.testing.assert_close([s.loss for s in steps], [s.loss for s in expected], rtol=tolerance, atol=0)
    return steps, budget


def assert_holds(steps, budget, *, may_pass=()):
    """Only the steps of these indices may be over the budget. Exactly those that are get a warning and are counted."""
    over = [index for index, step in enumerate(steps) if step.peak > budget]
    assert set(over) <= set(may_pass), [round(step.peak / budget, 3) for step in steps]
    assert [index for index, step in enumerate(steps) if step.warnings] == over, [step.warnings for step in steps]
    assert steps[-1].status.steps_over_budget == len(over)
    assert any(block.keep or not block.wrapped for block in steps[-1].status.plan.blocks)


def tokens(length=128, seed=0):
    return torch.randint(16, (2, length), generator=torch.Generator().manual_seed(seed))


def loss_of(model, length=128, seed=0):
    batch = tokens(length, seed)
    return F.cross_entropy(model(batch).flatten(0, 1), batch.flatten())


def net(**options):
    torch.manual_seed(0)
    return Net(**options)


one_call = with_backward(loss_of)
two_calls = with_backward(lambda model: -F.logsigmoid(loss_of(model) - loss_of(model, seed=1)))
