import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

from benchmarks import yardstick
from benchmarks.strategies import Residual, peak
from ckptwrap import remove_checkpointing
from ckptwrap.strategies.fx.chen import MetaInfoProp, chen_greedy, chen_sqrtn

both = pytest.mark.parametrize("algorithm", [chen_sqrtn, chen_greedy])
SHAPE = (4, 4, 6, 6)


class Awkward(nn.Module):
    """Weights and buffers read directly, a long skip, tuples, sizes, and writes through views."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(4, 1, 1))
        self.register_buffer("mean", torch.zeros(4))
        self.register_buffer("variance", torch.ones(4))
        self.conv, self.norm = nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4, momentum=None)

    def forward(self, x, scale=2.0):
        skip = x = self.conv(x)
        for _ in range(4):
            x = F.batch_norm(x * self.gain, self.mean, self.variance, training=True)
            left, right = self.norm(x).chunk(2, 1)
            x = torch.cat([right.sin(), F.dropout(left, 0.3)], 1)
            view = x.view(x.size(0), -1)
            x.mul_(scale)
            x = x.add_(1) + view.tanh().view_as(x) if _ % 2 else F.relu(x, inplace=True)
        return {"out": x + skip, "skip": skip}


class Aliased(nn.Module):
    """Every cut separates a write from a view that shows it."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)

    def forward(self, x):
        x = self.conv(x)
        view, total = x.flatten(1), 0
        for _ in range(6):
            x.mul_(1.5)
            total = total + (view + 1).sin()
        return total


def resnet(blocks=5):
    return nn.Sequential(*(Residual(4) for _ in range(blocks)), nn.Dropout())


MODELS = {
    "resnet": resnet,
    "awkward": Awkward,
    "aliased": Aliased,
    "in place": lambda: nn.Sequential(nn.Conv2d(4, 4, 1), *(nn.Dropout(0.1, inplace=True) for _ in range(8))),
    "one node": lambda: nn.Sequential(nn.Conv2d(4, 4, 1)),
    "two nodes": lambda: nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(inplace=True)),
}


def traced(model, x):
    gm = fx.symbolic_trace(model)
    MetaInfoProp(gm).run(x)
    return gm


def loss_of(model, x):
    out = model(x)
    return sum(part.square().sum() for part in (out.values() if isinstance(out, dict) else [out]))


def train(model, x):
    torch.manual_seed(1)
    losses = []
    for _ in range(2):
        losses.append(loss_of(model, x))
        losses[-1].backward()
    return losses, {name: weight.grad for name, weight in model.named_parameters()}, model.state_dict()


def flops(model, x):
    return yardstick.flops(lambda: loss_of(model, x))


def recompiled(gm):
    gm.recompile()
    return gm


@both
@pytest.mark.parametrize("kind", MODELS)
def test_the_result_is_exact(algorithm, kind, device):
    plain, x = MODELS[kind]().to(device), torch.randn(SHAPE, device=device)
    gm = traced(copy.deepcopy(plain), x)
    model = algorithm(gm)
    assert list(model.state_dict()) == list(gm.state_dict())
    assert_close(train(model, x), train(plain, x), rtol=0, atol=0)
    if kind != "one node":  # its replay stops before the convolution runs
        assert flops(model, x) > flops(plain, x)


@pytest.mark.parametrize("kind", ["resnet", "awkward"])
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda gm: pickle.loads(pickle.dumps(gm)), recompiled])
def test_copies_are_still_checkpointed(clone, kind):
    plain, x = MODELS[kind](), torch.randn(SHAPE)
    model = clone(chen_sqrtn(fx.symbolic_trace(copy.deepcopy(plain))))
    assert isinstance(model, fx.GraphModule)
    assert_close(train(model, x), train(plain, x), rtol=0, atol=0)
    assert flops(model, x) > flops(plain, x) == flops(remove_checkpointing(model), x)


@both
def test_the_peak_falls_and_the_given_module_is_as_it_was(algorithm):
    x = torch.randn(16, 4, 16, 16)
    gm = traced(resnet(25), x)
    code, before = gm.code, peak(gm, x)
    assert peak(algorithm(gm), x) < 0.3 * before
    assert (gm.code, peak(gm, x)) == (code, before)


@both
def test_labels_number_the_segments_and_cuts_fall_between_residual_blocks(algorithm):
    gm = traced(resnet(28), torch.randn(SHAPE))
    model = algorithm(gm)
    nodes = [node for node in gm.graph.nodes if node.op.startswith("call_")]
    labels = [node.activation_checkpoint for node in nodes]
    assert labels == sorted(labels)
    assert 7 <= len(set(labels)) <= 20
    assert all(index % 7 == 0 for index in range(1, len(labels)) if labels[index] != labels[index - 1])
    assert {node.activation_checkpoint for node in model.graph.nodes} == {None, *labels}


def test_greedy_follows_sizes_where_sqrtn_counts_nodes():
    wide = [nn.Linear(4, 256), *(nn.Tanh() for _ in range(16)), nn.Linear(256, 4)]
    x = torch.randn(256, 4)
    gm = traced(nn.Sequential(*wide, *(nn.Tanh() for _ in range(240))), x)
    assert peak(chen_greedy(gm), x) < 0.75 * peak(chen_sqrtn(gm), x)


def test_sizes_are_the_new_bytes_and_nothing_is_allocated_or_changed():
    model = nn.Sequential(nn.Linear(4, 1000), nn.BatchNorm1d(1000), nn.ReLU(inplace=True), nn.Dropout())
    gm, x = fx.symbolic_trace(model.append(nn.Unflatten(1, (10, 100)))), torch.randn(1000, 4)
    before = copy.deepcopy(gm.state_dict()), torch.get_rng_state()
    assert yardstick.peak_of(lambda: MetaInfoProp(gm).run(x)) < 10_000
    assert [node.activation_size for node in gm.graph.nodes] == [16_000, 4_000_000, 4_000_000, 0, 4_000_000, 0, 0]
    assert_close((gm.state_dict(), torch.get_rng_state()), before, rtol=0, atol=0)
    MetaInfoProp(gm).run(torch.empty(10**9, 4, device="meta"))
    assert list(gm.graph.nodes)[1].activation_size == 4 * 10**12


def test_nested_arguments_and_unused_state_survive():
    gm = fx.symbolic_trace(lambda pair: (pair["a"] * pair["b"]).sin(), {"pair": {"a": fx.PH, "b": fx.PH}})
    gm.register_buffer("unused", torch.ones(1))
    pair = {"a": torch.randn(3, requires_grad=True), "b": torch.randn(3)}
    model = chen_sqrtn(gm)
    assert_close(model(pair), gm(pair), rtol=0, atol=0)
    assert list(model.state_dict()) == ["unused"]


@both
def test_a_graph_without_operators_returns_its_input(algorithm):
    x = torch.ones(2)
    assert algorithm(traced(nn.Sequential(), x))(x) is x


def test_bad_arguments():
    gm = fx.symbolic_trace(resnet(1))
    with pytest.raises(ValueError, match="MetaInfoProp"):
        chen_greedy(gm)
    with pytest.raises(ValueError, match="conv1"):
        MetaInfoProp(gm).run(torch.ones(1, 3, 6, 6))
    with pytest.raises(ValueError, match="already"):
        chen_sqrtn(chen_sqrtn(gm))
    for function in (chen_sqrtn, chen_greedy, MetaInfoProp):
        with pytest.raises(TypeError, match="symbolic_trace"):
            function(resnet(1))
