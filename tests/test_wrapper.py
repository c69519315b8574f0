"""The options of `checkpoint_wrapper`, and `checkpoint` and `apply_checkpointing`."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from ckptwrap import apply_checkpointing, checkpoint, checkpoint_wrapper, disable_checkpointing
from ckptwrap.modules.routing import behaviour_of
from tests.oracle import Custom, agree, backward, batch, block, every_keep


@pytest.mark.parametrize("value", [torch.sin, None, nn.Linear, nn.ModuleList()])
def test_only_a_callable_module_can_be_wrapped(value):
    with pytest.raises(TypeError):
        checkpoint_wrapper(value)


@pytest.mark.parametrize(("given", "tier"), [({}, None), ({"any": 1}, "cpu"), (True, "cpu")])
def test_the_second_argument_is_read_for_its_truth(given, tier):
    assert behaviour_of(checkpoint_wrapper(block(), given)).strategy.offload == tier


@every_keep
def test_the_forward_counter(keep, device):
    model = checkpoint_wrapper(block().to(device), maintain_forward_counter=True, keep=keep)

    def counters():
        return {part._checkpoint_fwd_counter for part in model.modules()}

    for _ in range(2):
        first, second = model(batch(model)), model(batch(model))
        with torch.no_grad():
            model(batch(model))
        assert counters() == {2}
        backward(first, retain_graph=True)
        backward(first)
        assert counters() == {1}
        backward(second)
        assert counters() == {0}


def selective():
    return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])


@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"use_reentrant": True, "preserve_rng_state": False, "debug": True},
        {"early_stop": False},
        {"context_fn": selective},
    ],
)
@pytest.mark.parametrize(
    "function", [lambda m: m, lambda m: m.forward, lambda m: functools.partial(m.__call__), lambda m: lambda x: m(x)]
)
def test_checkpoint_of_a_function(function, keywords, device):
    def run(model):
        x = batch(model)
        backward(checkpoint(function(model), x, **keywords) if hasattr(model, "marked") else model(x))
        return x.grad

    agree(block(nn.BatchNorm1d(6), nn.Dropout()), run, wrap=lambda m, keep: setattr(m, "marked", True), device=device)


def test_checkpoint_passes_keywords_on_and_obeys_the_switch():
    calls = 0

    def function(x, *, function):
        nonlocal calls
        calls += 1
        return function(x)

    backward(checkpoint(function, torch.ones(2, requires_grad=True), function=torch.sin))
    with disable_checkpointing():
        backward(checkpoint(function, torch.ones(2, requires_grad=True), function=torch.sin))
    assert calls == 3


@pytest.mark.parametrize("blocks", [None, Custom, "layers.?", lambda module: isinstance(module, Custom)])
def test_apply_checkpointing_finds_the_blocks(blocks):
    model = nn.ModuleDict({"layers": nn.ModuleList(Custom(None) for _ in range(2)), "head": nn.Linear(6, 6)})
    apply_checkpointing(model, blocks)
    assert [path for path, part in model.named_modules() if behaviour_of(part)] == ["layers.0", "layers.1"]


@pytest.mark.parametrize("blocks", [None, nn.Conv1d, "missing.*"])
def test_apply_checkpointing_raises_if_nothing_matches(blocks):
    with pytest.raises(ValueError, match="Sequential"):
        apply_checkpointing(block(), blocks)
