import dataclasses
import sys

import pytest
import torch
from torch import nn

from ckptwrap import Plan, fit, plot, profile


@pytest.fixture(scope="module")
def workload():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(6)))
    x = torch.randn(512, 32)
    return model, lambda: model(x).sum()


@pytest.fixture(scope="module")
def plan(workload):
    return fit(*workload, 0.6, progress=False)


def test_a_saved_plan_draws_both_curves_the_budget_and_the_trade(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    memory, trade = plot(Plan.load(tmp_path / "plan.json"), tmp_path / "plan.png").axes
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert "MiB" in memory.get_ylabel()
    before, after, budget = ([2**20 * y for y in line.get_ydata()] for line in memory.lines)
    assert (before, after, budget[0]) == (list(plan.memory_before), list(plan.memory_after), plan.budget_bytes)
    assert [2**20 * x for x in trade.lines[0].get_xdata()] == sorted(peak for peak, _ in plan.trade_off)


def test_a_plan_without_curves(plan, tmp_path):
    bare = dataclasses.replace(plan, memory_before=(), memory_after=(), trade_off=(), unwrapped_peak_bytes=None)
    assert [line.get_label() for line in plot(bare, tmp_path / "bare.svg").axes[1].lines] == ["plan"]


def test_a_profile_draws_a_bar_per_block_whatever_its_name(workload, tmp_path):
    found = profile(*workload)
    blocks = (dataclasses.replace(found.blocks[0], name=r"$\nonsense$"), *found.blocks[1:])
    bars = plot(dataclasses.replace(found, blocks=blocks), tmp_path / "profile.png").axes[1].patches
    assert [1024 * bar.get_width() for bar in bars] == [block.saved_bytes for block in blocks]


def test_errors(plan, monkeypatch):
    with pytest.raises(TypeError, match="Plan or a Profile"):
        plot(plan.to_dict())
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"ckptwrap\[plot\]"):
        plot(plan)
