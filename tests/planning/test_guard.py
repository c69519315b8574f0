"""A plan from `fit` holds after its model has changed, or says that it does not."""

import pickle
import weakref

import pytest
import torch
from torch import nn

import ckptwrap
from ckptwrap.measure.meter import StorageMeter
from tests.oracle import counted
from tests.planning.models import Net, fit, floor_of, peak, step_for

pytestmark = pytest.mark.filterwarnings("error::UserWarning:ckptwrap")


def test_a_plan_made_in_eval_mode_holds_in_both_modes_without_measuring():
    model = Net().eval()
    plan = fit(model, step := step_for(model), budget := peak(model, step))
    assert not any(part.training for part in model.modules()) and "training mode" in str(plan)
    with counted(StorageMeter, "__init__") as meters:
        assert peak(model, step) <= budget and peak(model.train(), step) <= budget
    assert not meters


def test_a_budget_that_only_eval_mode_reaches_is_warned_of_in_training():
    model = Net().eval()
    plan = fit(model, step := step_for(model), floor_of(model, step))
    assert "eval mode only" in str(plan) and peak(model, step) <= plan.budget_bytes
    with pytest.warns(UserWarning, match=r"over its plan's budget.*train\(\) and eval\(\)") as caught:
        assert min(peak(model.train(), step) for _ in range(2)) > plan.budget_bytes
    assert sum("over its plan" in str(each.message) for each in caught) == 1


def test_a_step_that_only_runs_in_eval_mode():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(3))).eval()
    assert "raises ValueError" in str(fit(model, lambda: model(torch.ones(1, 8)).sum(), "1 MiB"))


def test_layers_unfrozen_after_planning_are_warned_of_also_by_a_pickled_model():
    model = Net().requires_grad_(False)
    model.blocks[3:].requires_grad_(True)
    fit(model, step_for(model), 0.6)
    model = pickle.loads(pickle.dumps(model)).requires_grad_(True)
    for _ in range(3):
        step_for(model)()
    step_for(model, 8)().backward()
    step_for(model, 8)().backward()
    with pytest.warns(UserWarning, match="other trainable weights"):
        step_for(model)().backward()


def test_a_plan_that_wraps_nothing_is_guarded_if_its_model_can_grow():
    model = Net().requires_grad_(False)
    model.head.requires_grad_(True)
    assert not any(block.wrapped for block in fit(model, step_for(model), 1.0).blocks)
    with pytest.warns(UserWarning, match="other trainable weights"):
        step_for(model.requires_grad_(True))().backward()


def test_a_planned_model_is_freed_without_the_collector(no_gc):
    model = Net()
    fit(model, step_for(model), 0.6).apply(other := Net())
    step_for(other)().backward()
    weight = weakref.ref(other.head.weight)
    del other
    assert weight() is None


def test_a_change_that_the_plan_survives_gets_no_warning():
    model = Net()
    plan = fit(model, step_for(model), 0.6)
    model.blocks[:2].requires_grad_(False)
    assert peak(model, step_for(model)) <= plan.budget_bytes
    assert type(ckptwrap.remove_checkpointing(model)) is Net
