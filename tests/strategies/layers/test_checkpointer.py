import copy
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from benchmarks import yardstick
from benchmarks.strategies import STACKS, Loop, peak
from ckptwrap import checkpoint_wrapper, remove_checkpointing
from ckptwrap.modules import routing
from ckptwrap.strategies.layers.checkpointer import CheckpointStrategy, GradientCheckpointer, checkpoint_sequential
from tests.oracle import Log

segments_of = GradientCheckpointer.create_checkpoint_segments


def applied(model, strategy="sqrt_n", *names, **options):
    return GradientCheckpointer(strategy).apply_checkpointing(model, *names, **options)


def wrapped_names(model):
    return [name for name, module in model.named_modules() if routing.behaviour_of(module) is not None]


def stateful(count=4):
    kinds = (lambda: nn.Linear(8, 8), lambda: nn.BatchNorm1d(8), nn.GELU, nn.Dropout)
    return [kind() for _ in range(count) for kind in kinds]


def in_place():
    kinds = (lambda: nn.Linear(8, 8), lambda: nn.Dropout(inplace=True), lambda: nn.ReLU(inplace=True))
    return nn.Sequential(*(kind() for _ in range(6) for kind in kinds))


def views():
    """Runs start at layers whose input is overwritten later, through their output."""
    kinds = (lambda: nn.Linear(8, 8), nn.Identity, nn.Flatten, lambda: nn.ReLU(inplace=True), nn.Tanh)
    return nn.Sequential(*(kind() for _ in range(3) for kind in kinds))


def frozen():
    model = nn.Sequential(*stateful())
    model[:6].requires_grad_(False)
    model[8].requires_grad_(False)
    return model


def mlp(hidden, width=8):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


MODELS = {
    "flat": lambda: nn.Sequential(*stateful()),
    "loop": lambda: Loop([nn.Sequential(*stateful(1)) for _ in range(9)]),
    "in place": in_place,
    "shared": lambda: nn.Sequential(*stateful(1) * 4),
    "frozen": frozen,
    "views": views,
    "mixed": lambda: nn.Sequential(*(part for _ in range(5) for part in (mlp(16), nn.Dropout()))),
}


def train(model, x, call=None, backwards=1):
    torch.manual_seed(1)
    outputs = []
    for _ in range(3):
        outputs.append((call or model)(x))
        loss = outputs[-1].square().sum()
        for remaining in reversed(range(backwards)):
            loss.backward(retain_graph=remaining > 0)
    return outputs, [weight.grad for weight in model.parameters()], model.state_dict(), torch.rand(4, device=x.device)


@pytest.mark.parametrize("backwards", [1, 2])
@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("strategy", CheckpointStrategy)
def test_every_strategy_is_exact(strategy, kind, backwards, device):
    plain, x = MODELS[kind]().to(device), torch.randn(6, 8, device=device)
    model = applied(copy.deepcopy(plain), strategy)
    assert_close(train(model, x, backwards=backwards), train(plain, x, backwards=backwards), rtol=0, atol=0)
    assert wrapped_names(model)


@pytest.mark.parametrize("kind", MODELS)
def test_sqrt_n_replays_each_layer_at_most_once(kind):
    model, x = MODELS[kind](), torch.randn(6, 8)
    with torch.no_grad(), torch.utils.flop_counter.FlopCounterMode(display=False) as forward:
        model(x)
    plain = yardstick.flops(lambda: model(x).sum())
    applied(model)(x)
    extra = yardstick.flops(lambda: model(x).sum()) - plain
    assert extra <= forward.get_total_flops()
    assert extra > 0 or kind == "frozen"  # there, the only product in a run is its last layer


@pytest.mark.parametrize("kind", STACKS)
def test_sqrt_n_peaks_at_a_few_times_the_root_of_depth(kind):
    model, x = STACKS[kind](100), torch.randn(256, 64)
    before = peak(model, x)
    assert peak(applied(model), x) < 0.3 * before


@pytest.mark.parametrize("kind", ["in place", "shared", "mixed"])
def test_runs_are_not_broken(kind):
    model, x = nn.Sequential(*(layer for _ in range(5) for layer in MODELS[kind]())), torch.randn(2048, 8)
    before = peak(model, x)
    applied(model)(x)
    assert peak(model, x) < 0.4 * before


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("strategy", CheckpointStrategy)
def test_every_strategy_lowers_the_peak(strategy, flat):
    blocks = [mlp(64) for _ in range(12)]
    model, x = nn.Sequential(*([leaf for block in blocks for leaf in block] if flat else blocks)), torch.randn(512, 8)
    before = peak(model, x)
    applied(model, strategy)(x).sum().backward()
    assert peak(model, x) < 0.85 * before


@pytest.mark.parametrize("backward", [False, True])
def test_a_run_leaks_nothing(no_gc, backward):
    model, x = applied(nn.Sequential(*stateful())), torch.randn(6, 8)
    storages = []
    for layer in model:
        layer.register_forward_hook(lambda _, __, out: storages.append(weakref.ref(out.untyped_storage())))
    loss = model(x).sum()
    assert sum(storage() is not None for storage in storages) == 3  # the inputs of the second to fourth runs
    if backward:
        loss.backward()
    else:
        del loss
    assert all(storage() is None for storage in storages)
    reference = weakref.ref(model[0])
    del model, layer
    assert reference() is None


@pytest.mark.parametrize("strategy", CheckpointStrategy)
def test_wrappers_act_in_training_mode_only(strategy):
    model, x = Loop([mlp(64) for _ in range(4)]).eval(), torch.randn(512, 8)
    before = peak(model, x)
    assert peak(applied(model, strategy), x) == before


def test_selective_replays_no_product():
    model, x = Loop([mlp(16) for _ in range(4)]), torch.randn(6, 8)
    before = yardstick.flops(lambda: model(x).sum())
    assert yardstick.flops(lambda: applied(model, "selective")(x).sum()) == before


def test_uniform_takes_an_interval_and_replaces_an_earlier_choice():
    model = applied(Loop([mlp(8) for _ in range(5)]), "uniform")
    assert len(wrapped_names(model)) == 5
    GradientCheckpointer("uniform", interval=2).apply_checkpointing(model)
    assert wrapped_names(model) == ["layers.0", "layers.2", "layers.4"]


class Widen(nn.Module):
    """Holds much and has few weights, so counting weights would choose wrongly."""

    def __init__(self, copies):
        super().__init__()
        self.copies, self.mlp, self.norm = copies, mlp(64 // copies), nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm(self.mlp(x)).repeat(self.copies, 1, 1).sin().mean(0)


def uneven():
    return Loop([Widen(copies) for copies in (1, 64, 1, 2, 32)])


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_memory_based_measures_on_the_first_training_step(clone):
    model, x = clone(applied(uneven(), "memory")), torch.randn(6, 8)
    model.eval()(x).sum().backward()
    with torch.no_grad():
        model.train()(x)
    model(x).sum().backward()
    assert len(wrapped_names(model)) == 5
    model(x).sum().backward()
    assert wrapped_names(model) == ["layers.1", "layers.4"]


def test_memory_based_measures_at_once_without_a_trace():
    model, x = uneven().eval(), torch.randn(6, 8)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    applied(model, "memory", step=lambda: model(x).sum())
    assert wrapped_names(model) == ["layers.1", "layers.4"]
    assert_close((model.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    assert not any(module.training for module in model.modules())


def test_memory_based_inside_another_region_is_exact():
    plain, x = uneven(), torch.randn(6, 8)
    model = checkpoint_wrapper(applied(copy.deepcopy(plain), "memory"))
    assert_close(train(model, x), train(plain, x), rtol=0, atol=0)


def test_names_wrap_just_those():
    model = applied(Loop([mlp(8) for _ in range(4)]), "sqrt_n", ["layers.1", "layers.3"])
    assert wrapped_names(model) == ["layers.1", "layers.3"]
    assert not wrapped_names(remove_checkpointing(model))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda model: applied(model, "sqrt_n", ["layers.0", "layer.1"]), ValueError, "Did you mean 'layers.1'"),
        (lambda model: applied(model, "sqrt_n", ["layers.0", "layers"]), ValueError, "no forward"),
        (lambda model: applied(model, "sqrt_n", "layers.0"), TypeError, "list of names"),
        (lambda model: applied(model, "sqrt"), ValueError, "sqrt_n"),
        (lambda model: applied(model, "uniform", step=lambda: 0), ValueError, "MEMORY_BASED"),
        (lambda model: applied(model, "memory", step=3), TypeError, "step"),
        (lambda model: applied(model, "memory", step=lambda: 1 / 0), ZeroDivisionError, "zero"),
        (lambda model: applied(model, "memory", step=lambda: torch.ones(())), ValueError, "step"),
        (lambda model: applied([model]), TypeError, "keras.Model"),
        (lambda model: applied(nn.Linear(2, 2)), ValueError, "no layers"),
        (lambda model: GradientCheckpointer("uniform", interval=0), ValueError, "interval"),
        (lambda model: GradientCheckpointer(interval=2), ValueError, "UNIFORM"),
        (lambda model: segments_of(model, 0), ValueError, "n_segments"),
        (lambda model: segments_of(model, 2.0), TypeError, "n_segments"),
        (lambda model: segments_of("model"), TypeError, "keras.Model"),
        (lambda model: checkpoint_sequential(model, 1), TypeError, "list"),
        (lambda model: checkpoint_sequential([model, 3], 1), TypeError, r"modules\[1\]"),
        (lambda model: checkpoint_sequential([model], 1, 0), ValueError, "segments"),
    ],
)
def test_bad_arguments_leave_the_model_alone(call, error, message):
    model = Loop([mlp(8) for _ in range(4)])
    with pytest.raises(error, match=message):
        call(model)
    assert not wrapped_names(model)


@pytest.mark.parametrize(("count", "lengths"), [(None, [4, 4, 4]), (5, [3, 3, 2, 2, 2]), (1, [12]), (99, [1] * 12)])
def test_segments_are_the_leaves_in_order(count, lengths):
    segments = segments_of(Loop([mlp(8) for _ in range(4)]), count)
    assert list(map(len, segments)) == lengths
    assert [name for segment in segments for name in segment] == [f"layers.{i}.{j}" for i in range(4) for j in range(3)]


def test_empty_models():
    x = torch.ones(2)
    assert segments_of(nn.Sequential()) == segments_of(nn.Module(), 3) == []
    assert checkpoint_sequential([], x) is x
    assert checkpoint_sequential(nn.Sequential(), x, 2) is x


@pytest.mark.parametrize("segments", [None, 1, 5, 99])
@pytest.mark.parametrize("kind", ["flat", "in place", "shared"])
def test_checkpoint_sequential_is_exact(kind, segments, device):
    plain, x = MODELS[kind]().to(device), torch.randn(6, 8, device=device)
    model, calls = copy.deepcopy(plain), Log()
    model[0].register_forward_pre_hook(lambda *_: calls.append(1))
    found = train(model, x, lambda x: checkpoint_sequential(model, x, segments))
    assert_close(found, train(plain, x), rtol=0, atol=0)
    assert len(calls) == 3 * 2 * (4 if kind == "shared" else 1)


def test_checkpoint_sequential_lowers_the_peak():
    model, x = STACKS["flat Sequential"](64), torch.randn(256, 64)
    assert yardstick.peak_bytes(model, lambda: checkpoint_sequential(list(model), x).sum()) < 0.35 * peak(model, x)
