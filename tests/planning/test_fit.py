import copy
import functools
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ckptwrap
from benchmarks import peers, yardstick
from ckptwrap import _compat
from tests.planning.models import Block, Net, assert_exact, fit, floor_of, outcome, peak, step_for, wrapped_names


@pytest.mark.parametrize("minimize", ["time", "flops"])
def test_every_budget_from_the_floor_up_is_held(device, minimize):
    model = Net().to(device)
    step = step_for(model)
    unwrapped, floor = peak(model, step), floor_of(model, step)
    assert floor < 0.4 * unwrapped
    for budget in np.linspace(floor, unwrapped - 1, 5).astype(int):
        plan = fit(model, step, budget, minimize=minimize)
        assert peak(model, step) == plan.peak_bytes <= budget
        assert_exact(model)


@pytest.mark.parametrize("budget", [1.0, "auto", "100 MB", None])
def test_nothing_is_wrapped_if_the_unwrapped_step_fits(budget, device):
    model = Net().to(device)
    unwrapped = peak(model, step_for(model))
    ckptwrap.apply_checkpointing(model)
    plan = fit(model, step_for(model), budget or unwrapped)
    assert (wrapped_names(model), plan.peak_bytes, plan.slowdown) == ([], unwrapped, 1)


def test_a_share_is_of_the_unwrapped_peak():
    model = Net()
    unwrapped = peak(model, step_for(model))
    assert 0.49 * unwrapped < fit(model, step_for(model), 0.5).budget_bytes <= 0.5 * unwrapped


@pytest.mark.parametrize("peer", [name for name in peers.PEERS if name != "unwrapped"])
def test_replays_no_more_than_a_peer_at_its_peak(peer, device):
    model, rival = Net().to(device), Net().to(device)
    peers.PEERS[peer](list(rival.blocks))
    fit(model, step_for(model), peak(rival, step_for(rival)), minimize="flops")
    assert yardstick.flops(step_for(model)) <= yardstick.flops(step_for(rival))


def test_flops_plans_are_repeatable_and_their_flops_are_true(device):
    model = Net().to(device)
    step = step_for(model)
    plain = yardstick.flops(step)
    plan = fit(model, step, 0.35, minimize="flops")
    assert fit(model, step, 0.35, minimize="flops") == plan
    assert yardstick.flops(step) - plain == plan.replayed_flops > 0


def test_planning_itself_fits_even_under_the_users_profiler():
    model = ckptwrap.apply_checkpointing(Net(depth=12))
    step = step_for(model)
    budget = peak(model, step)
    assert yardstick.peak_of(lambda: fit(model, step, int(1.2 * budget))) <= 1.1 * 1.2 * budget
    assert peak(model, step) <= 1.2 * budget


def test_chains_reach_below_every_block_wrapped():
    model, x = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(36))), torch.randn(512, 16)
    all_blocks = peak(ckptwrap.apply_checkpointing(model), lambda: model(x).sum())
    fit(model, lambda: model(x).sum(), all_blocks // 2)
    assert peak(model, lambda: model(x).sum()) <= all_blocks // 2
    assert_exact(model, lambda m: lambda: m(x).sum())


def test_offload_lowers_the_floor(tmp_path, device):
    model = Net(depth=16).to(device)
    step = step_for(model, batch=4)
    floor = floor_of(model, step, offload=tmp_path)
    assert floor < 0.9 * floor_of(model, step)
    plan = fit(model, step, floor, offload=tmp_path)
    assert any(block.offload for block in plan.blocks)
    assert peak(model, step) <= floor
    assert_exact(model)


def test_a_budget_out_of_reach_names_the_floor_and_its_holder():
    model = ckptwrap.apply_checkpointing(Net(depth=2, classes=4096), "blocks.0")
    step = step_for(model, length=512)
    with pytest.raises(ckptwrap.BudgetError, match=r"(?s)output of 'head'.*With exact=False it needs") as caught:
        fit(model, step, "1 MB")
    assert wrapped_names(model) == ["blocks.0"]
    assert fit(model, step, caught.value.floor_bytes).peak_bytes == caught.value.floor_bytes


def test_inexact_plans_chunk_the_loss(device):
    model = Net(depth=2, classes=16384, width=8).to(device)
    step = step_for(model, length=512)
    budget = floor_of(model, step) // 3
    plan = fit(model, step, budget, exact=False)
    assert plan.chunked_heads == ("head",)
    assert peak(model, step) <= budget
    assert ckptwrap.verify(model, step)
    assert fit(model, step, "1 GiB", exact=False).chunked_heads == ()


def test_the_plan_says_why_the_loss_is_not_chunked():
    model, tokens = Net(), torch.randint(16, (2, 128))
    plan = fit(model, lambda: model(tokens).square().mean(), 0.6, exact=False)
    assert not plan.chunked_heads and "not chunked" in str(plan)


class Stateful(Block):
    def __init__(self, width):
        super().__init__(width)
        self.batch_norm, self.table = nn.BatchNorm1d(128), nn.Embedding(4, width, max_norm=0.5)
        self.register_buffer("history", torch.zeros(2**15))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        self.history += 1
        return super().forward(self.batch_norm(x) + self.table(torch.tensor(0)) * random.random())


@pytest.mark.parametrize("failure", [None, ValueError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was(failure):
    model, runs = Net(block=Stateful), []
    for weight in list(model.parameters())[::2]:
        weight.grad = torch.randn_like(weight)
    run = step_for(model)

    def state():
        gradients = [weight.grad if weight.grad is not None else torch.empty(0) for weight in model.parameters()]
        return copy.deepcopy(
            (model.state_dict(), gradients, torch.get_rng_state(), model.blocks[0].calls, random.getstate()[1])
        )

    def step():
        loss = run()
        runs.append(1)
        if failure and len(runs) == 2:
            raise failure
        return loss

    before = state()
    if failure:
        with pytest.raises(failure):
            fit(model, step, 0.6)
    else:
        fit(model, step, 0.6)
    assert_close(state(), before, rtol=0, atol=0)
    assert bool(wrapped_names(model)) == (failure is None)


def test_another_size_or_branch_stays_exact(device):
    class Branching(Block):
        def forward(self, x):
            return super().forward(x if x.shape[1] > 64 else self.out(x).relu_())

    model = Net(block=Branching).to(device)
    fit(model, step_for(model), 0.5)
    assert_exact(model, lambda m: step_for(m, length=17, batch=3))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def double(channels):
            layers = ((nn.Conv2d(c, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)) for c in (channels, 8))
            return nn.Sequential(*(layer for group in layers for layer in group))

        self.downs, self.ups = nn.ModuleList(map(double, (3, 8, 8))), nn.ModuleList(map(double, (16, 16, 16)))

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = F.max_pool2d(skips[-1], 2)
        for up in self.ups:
            x = up(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x


class Shared(Net):
    def forward(self, x):
        for _ in range(6):
            x = self.blocks[0](x)
        return x


class AddsInPlace(Net):
    def forward(self, x):
        x = x * 1
        for block in self.blocks:
            x += block(x)
        return x


class Doubling(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mlp = Block(width).mlp

    def forward(self, x):
        return self.mlp(x * 2)


class WritesUnseen(Doubling):
    def forward(self, x):
        hidden = self.mlp[0](x)
        if hidden.is_cpu:
            hidden.detach().numpy()[:] *= 0.5
        else:
            with _compat.no_dispatch_modes():  # as unseen as a Triton kernel's write
                hidden.data.mul_(0.5)
        return self.mlp[1:](hidden)


LAYOUTS = {
    "u-net": (UNet, (2, 3, 64, 64)),
    "one block, many calls": (lambda: Shared(depth=1), (2, 128, 32)),
    "flat": (lambda: nn.Sequential(*(f() for _ in range(16) for f in (lambda: nn.Linear(32, 32), nn.GELU))), (512, 32)),
    "no blocks": (lambda: Block(), (8, 128, 32)),
    "input changed in place": (lambda: AddsInPlace(block=Doubling), (2, 128, 32)),
    "hidden write": (lambda: nn.Sequential(*(WritesUnseen(32) for _ in range(6))), (256, 32)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts(layout, device):
    build, shape = LAYOUTS[layout]
    model, x = build().to(device), torch.randn(shape, device=device)

    def make_step(m):
        return lambda: m(x).square().mean()

    budget = int((0.97 if layout == "no blocks" else 0.8) * peak(model, make_step(model)))
    fit(model, make_step(model), budget)
    assert peak(model, make_step(model)) <= budget
    assert_exact(model, make_step)


def test_blocks_can_be_named():
    model = Net()
    plan = fit(model, step_for(model), 0.8, blocks="blocks.*.mlp")
    assert [block.name for block in plan.blocks] == [f"blocks.{index}.mlp" for index in range(6)]


def test_autocast_stays_exact(device):
    def make_step(m):
        return torch.autocast(device.type, torch.bfloat16)(step_for(m, length=64))

    model = Net().to(device)
    plan = fit(model, make_step(model), 0.5)
    assert peak(model, make_step(model)) <= plan.budget_bytes
    assert_exact(model, make_step)


@pytest.mark.parametrize(
    ("step", "options", "error"),
    [
        (lambda m: lambda: None, {}, TypeError),
        (lambda m: lambda: step_for(m)().detach(), {}, ValueError),
        (lambda m: step_for(m)(), {}, TypeError),
        (step_for, {"minimize": "memory"}, ValueError),
        (step_for, {"offload": "nowhere"}, ValueError),
        (step_for, {"optimizer": "adam"}, TypeError),
        (step_for, {"blocks": "nothing.*"}, ValueError),
    ],
)
def test_bad_arguments_change_nothing(step, options, error):
    model = Net(depth=2)
    before = outcome(model, step_for(model))
    with pytest.raises(error):
        fit(model, step(model), 0.8, **options)
    assert wrapped_names(model) == []
    assert_close(outcome(model, step_for(model)), before, rtol=0, atol=0)


def test_progress_is_shown(capsys):
    model = Net(depth=2)
    ckptwrap.fit(model, step_for(model), 0.9)
    assert "planning" in capsys.readouterr().err


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


def test_blocks_of_operators_that_cannot_be_repeated_are_replayed_whole(device):
    model, x = (
        nn.Sequential(*(Recurrent(16, 16) for _ in range(4))).to(device),
        torch.randn(*{"cpu": (32, 4), "cuda": (256, 256)}[device.type], 16, device=device),
    )
    unwrapped, rival = peak(model, lambda: model(x).sum()), copy.deepcopy(model)
    for layer in rival:
        layer.flatten_parameters()
    peers.whole_blocks(list(rival))
    # No plan can lower cuDNN's workspace, so a fixed share may lie below the floor there.
    budget = int(0.7 * unwrapped) if x.is_cpu else (unwrapped + peak(rival, lambda: rival(x).sum())) // 2
    plan = fit(model, lambda: model(x).sum(), budget, blocks=Recurrent)
    assert peak(model, lambda: model(x).sum()) <= budget and plan.blocks[0].wrapped


def test_blocks_that_the_traced_step_skipped_are_allowed_for():
    model, x = Net(), torch.randn(2, 128, 32, requires_grad=True)

    def step(count=4):
        return nn.Sequential(*model.blocks[:count])(x).sum()

    budget = int(1.05 * peak(model, step))
    assert "2 blocks did not run" in str(fit(model, step, budget))
    assert peak(model, lambda: step(6)) <= 1.5 * budget
    assert wrapped_names(model)[-2:] == ["blocks.4", "blocks.5"]


@pytest.mark.parametrize("habit", ["zeroes gradients", "reentrant checkpoint", "calls backward"])
def test_gradients_survive_a_step_that_touches_them(habit):
    model, x = Net(depth=3), torch.randn(2, 128, 32, requires_grad=True)
    model.head.bias.grad = kept = torch.ones(16)

    def step():
        if habit == "zeroes gradients":
            model.zero_grad()
        hidden = nn.Sequential(*model.blocks)(x)
        reentrant = functools.partial(torch.utils.checkpoint.checkpoint, model.head, use_reentrant=True)
        loss = (reentrant if habit == "reentrant checkpoint" else model.head)(hidden).square().sum()
        if habit == "calls backward":
            loss.backward()
        return {"loss": loss}

    with pytest.raises(ValueError, match="not call backward") if habit == "calls backward" else nullcontext():
        fit(model, step, 0.8)
    assert [name for name, weight in model.named_parameters() if weight.grad is not None] == ["head.bias"]
    assert model.head.bias.grad is kept and kept.eq(1).all()


@pytest.mark.parametrize("planner", ["fit", "autofit"])
@pytest.mark.parametrize("compile_", [torch.jit.script, lambda module: torch.jit.trace(module, torch.ones(2, 32))])
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_model_with_a_torchscript_submodule_is_planned(planner, compile_):
    def build():
        torch.manual_seed(0)
        model = Net()
        model.head = compile_(model.head)
        return model

    model, plain = build(), build()
    budget = int(0.7 * peak(plain, step_for(plain)))
    if planner == "fit":
        fit(model, step_for(model), budget, minimize="flops")
    else:
        ckptwrap.autofit(model, budget, minimize="flops", progress=False)
    for _ in range(3):
        assert_close(outcome(model, step_for(model)), outcome(plain, step_for(plain)))
    assert peak(model, step_for(model)) <= budget
