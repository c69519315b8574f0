import contextlib
import copy
import inspect
import json
import pickle
import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from benchmarks import yardstick
from benchmarks.elastic import WIDTH, Attention, Flagged, Mlp, Net, fixed_step, run
from ckptwrap import ElasticModuleMixin, LinearMemoryController, checkpoint_wrapper, is_checkpointing
from ckptwrap.modules import routing

# Written by version 1. Later releases must still read it: add to this, and never edit it.
STATE_V1 = """{"format": "ckptwrap-elastic", "version": 1, "samples": [
    [100.0, 3000, [[1.0, 2000], [1.0, 2000], [0.750000001, 2000], [0.500000001, 2000]], 1.0],
    [200.0, 6000, [[1.0, 4000], [1.0, 4000], [0.750000001, 4000], [0.500000001, 4000]], 1.0]]}"""


class Spy(Mlp):
    def __init__(self, seen):
        super().__init__()
        self.note = seen.append

    def forward(self, x):
        self.note(is_checkpointing())
        return super().forward(x)


def net(block=Mlp, depth=8):
    return Net([block() for _ in range(depth)])


def attached(model, budget):
    controller = LinearMemoryController(budget)
    model.register_memory_controller(controller)
    return controller


def train(model, controller, size, device="cpu"):
    x = torch.randn(size, WIDTH, device=device)
    with controller.record():
        model(x).sum().backward()
    return controller.log()


def spread(count):
    return [round(48 * (1 + 7 * index / (count - 1))) for index in range(count)]


@pytest.mark.parametrize(
    ("ratio", "count", "exact"), [(1, 0, 1.0), (0.99, 2, 0.875), (0.75, 3, 0.75), (0.55, 5, 0.5), (0, 8, 0.125)]
)
def test_ratio_checkpoints_the_first_blocks(ratio, count, exact):
    seen = []
    model, flagged = net(lambda: Spy(seen)), net(Flagged)
    with model.with_mem_ratio(ratio) as found, flagged.with_mem_ratio(ratio):
        model(torch.ones(2, WIDTH))
        assert seen == [block.use_checkpoint for block in flagged.blocks] == [index < count for index in range(8)]
        assert not any(map(routing.behaviour_of, flagged.blocks))
    assert found == exact


def test_earlier_state_returns_after_an_exception():
    model = Net([Mlp(), Flagged(), Flagged(), checkpoint_wrapper(Mlp())])
    model.blocks[2].use_checkpoint = True
    how = routing.behaviour_of(model.blocks[3])
    with pytest.raises(KeyError), model.with_mem_ratio(0.9):
        assert not model.blocks[2].use_checkpoint and routing.behaviour_of(model.blocks[3]) is None
        raise KeyError
    assert type(model.blocks[0]) is Mlp and routing.behaviour_of(model.blocks[3]) is how
    assert [block.use_checkpoint for block in model.blocks[1:3]] == [False, True]


def test_bad_arguments():
    for ratio, error in [(-0.1, ValueError), (1.1, ValueError), (float("nan"), ValueError), ("1", TypeError)]:
        with pytest.raises(error, match="mem_ratio"), net().with_mem_ratio(ratio):
            pass
    for budget in (0.5, -1, "lots"):
        with pytest.raises(ValueError, match="budget"):
            LinearMemoryController(budget)
    with pytest.raises(TypeError, match="LinearMemoryController"):
        net().register_memory_controller("1GiB")
    with pytest.raises(TypeError, match=r"self\.blocks"):
        attached(type("Bare", (ElasticModuleMixin, nn.Linear), {})(2, 2), "1MiB")


def test_input_size():
    size = net()._get_input_size
    assert size(SimpleNamespace(feats=torch.ones(7, 3)), torch.ones(2)) == 7
    assert size(None, x=torch.ones(2, 3)) == 6
    with pytest.raises(TypeError, match="_get_input_size"):
        size("text")


def test_mixin_before_a_model_class_asks_once_and_only_in_training():
    class Base(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*(Flagged() for _ in range(4)))

        def forward(self, x, scale=1):
            return self.blocks(x) * scale

    class Elastic(ElasticModuleMixin, Base):
        pass

    class Derived(Elastic):
        def forward(self, x):
            return super().forward(x, 2)

    assert list(inspect.signature(Elastic().forward).parameters) == ["x", "scale"]
    runs, x = [], torch.ones(2, WIDTH)
    controller = SimpleNamespace(get_mem_ratio=lambda size: 0.6, update_run_states=lambda *run: runs.append(run))
    for model in (Elastic(), Derived()):
        model.register_memory_controller(controller)
        model(x)
        with torch.no_grad():
            model(x)
        model.eval()(x)
    assert runs == [(2 * WIDTH, 0.5)] * 2


def test_an_overridden_with_mem_ratio_is_used_and_learned_from():
    class Own(Net):
        @contextlib.contextmanager
        def with_mem_ratio(self, mem_ratio=1.0):
            asked.append(mem_ratio)
            with super().with_mem_ratio(mem_ratio) as exact:
                yield exact

    asked, model = [], Own([Flagged() for _ in range(4)])
    controller = attached(model, "1MiB")
    for _ in range(2):
        train(model, controller, 8)
    assert asked == [0, 1]


def test_training_equals_the_unwrapped_models_as_the_ratio_changes(device):
    plain = net(lambda: nn.Sequential(Mlp(), nn.BatchNorm1d(WIDTH), nn.Dropout(0.3))).to(device)
    model, ratios = copy.deepcopy(plain), set()
    controller = attached(model, "2MiB")
    for size in (256, 16, 200, 256, 400):
        torch.manual_seed(size)
        ratios.add(train(model, controller, size, device)["mem_ratio"])
        torch.manual_seed(size)
        plain(torch.randn(size, WIDTH, device=device)).sum().backward()
    assert len(ratios) > 2
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("blocks", "sizes"),
    [
        (lambda: [Attention() for _ in range(6)], spread(8)),
        (lambda: [Attention() for _ in range(6)], [48, 49, 50, 384, 200, 384]),
        (lambda: [Mlp(factor) for factor in (8, 8, 8, 1, 1, 1)], spread(8)[::-1]),
        (lambda: [Flagged(factor) for factor in (8, 8, 8, 1, 1, 1)], spread(8)[::-1]),
    ],
    ids=["quadratic, ascending", "quadratic, a jump", "unequal blocks", "unequal flagged blocks"],
)
def test_no_batch_passes_the_budget(blocks, sizes):
    assert run(Net(blocks()), sizes, 0.65)[0] <= 1


@pytest.mark.parametrize("block", [Mlp, Flagged])
def test_replays_half_of_the_best_fixed_ratio(block):
    model, sizes = net(block, 12), random.Random(0).sample(spread(200), 200)
    budget = int(0.7 * yardstick.peak_bytes(model, fixed_step(model, 1.0, 384)))
    assert yardstick.peak_bytes(model, fixed_step(model, 1 - 2.5 / 12, 384)) > budget  # so a fixed count is 5 or more
    controller = attached(model, budget)
    logs = [train(model, controller, size) for size in sizes]
    counts = [0 if log["mem_ratio"] == 1 else round((1 - log["mem_ratio"]) * 12) + 1 for log in logs]
    assert max(log["peak_bytes"] for log in logs) <= budget
    assert counts[0] == 12
    assert sum(count * size for count, size in zip(counts, sizes)) <= 0.5 * 5 * sum(sizes)


def test_gradients_are_no_part_of_the_peak_wherever_they_are_cleared(device):
    model = net(lambda: Mlp(64)).to(device)
    controller = attached(model, "10MiB")
    controller.get_mem_ratio = lambda size: 0.0
    train(model, controller, 8, device)  # workspaces
    model.zero_grad()
    from_none, allocated = (train(model, controller, 8, device)["peak_bytes"] for _ in range(2))
    with controller.record():
        model.zero_grad()
        model(torch.randn(8, WIDTH, device=device)).sum().backward()
    assert [from_none, controller.log()["peak_bytes"]] == pytest.approx([allocated] * 2, rel=0.1)


def test_a_broken_bound_warns_and_makes_it_careful():
    model = net()
    model._get_input_size = lambda x: 1
    controller = attached(model, "1MiB")
    train(model, controller, 16)
    with pytest.warns(UserWarning, match="_get_input_size"):
        train(model, controller, 200)
    assert train(model, controller, 200)["peak_bytes"] <= 2**20


def test_a_budget_below_the_floor_warns_once():
    model = net()
    controller = attached(model, "10KiB")
    with pytest.warns(UserWarning, match="every block checkpointed") as caught:
        assert [train(model, controller, 64)["mem_ratio"] for _ in range(2)] == [0.125] * 2
    assert len(caught) == 1


def test_misused_steps_teach_nothing():
    model, x = net(), torch.ones(4, WIDTH)
    controller = attached(model, "auto")
    with pytest.warns(UserWarning, match="until steps run inside"):
        model(x)
    with pytest.warns(UserWarning, match="no backward"), controller.record():
        model(x)
    with pytest.raises(ValueError, match="sizes 128 and 64"), controller.record():
        model(x).sum().backward()
        model(x[:2])
    with pytest.raises(RuntimeError, match="already open"), controller.record(), controller.record():
        pass
    assert controller.state_dict()["samples"] == []
    assert [train(model, controller, 4)["mem_ratio"] for _ in range(2)] == [0.125, 1]


def test_two_modules_share_a_controller():
    first, second = net(depth=4), net(Attention, 6)
    both, x = nn.Sequential(first, second), torch.randn(256, WIDTH)
    budget = int(0.7 * yardstick.peak_bytes(both, lambda: both(x).sum()))
    second.register_memory_controller(controller := attached(first, budget))
    assert max(yardstick.peak_of(lambda: train(both, controller, 256)) for _ in range(4)) <= budget
    assert controller.log()["mem_ratio"] > 0.4


def test_state_survives_json_and_copies_of_the_model():
    model, restored = net(), LinearMemoryController("1MiB")
    controller = attached(model, "1MiB")
    for size in (64, 256, 128):
        train(model, controller, size)
    restored.load_state_dict(json.loads(json.dumps(controller.state_dict())))
    copies = (controller, restored, pickle.loads(pickle.dumps(model))._memory_controller)
    ratios = [[each.get_mem_ratio(size * WIDTH) for size in (64, 160, 256, 999)] for each in copies]
    assert ratios[0] == ratios[1] == ratios[2]
    assert len(set(ratios[0])) > 2


def test_reads_version_1_and_refuses_damage():
    controller, state = LinearMemoryController(12_000), json.loads(STATE_V1)
    controller.load_state_dict(state)
    for change in ({"format": "x"}, {"version": 2}, {"samples": [[1, 2]]}, {"samples": [[0, 1, [], 1]]}):
        with pytest.raises(ValueError, match="state"):
            controller.load_state_dict(state | change)
    assert [controller.get_mem_ratio(size) for size in (100, 150, 200, 400)] == pytest.approx([1, 0.75, 0.5, 0])
