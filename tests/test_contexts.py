"""The per-thread switches, and how often a forward runs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from ckptwrap import checkpoint_wrapper, disable_checkpointing, enable_checkpointing, is_checkpointing, is_recomputing
from tests.oracle import Log, backward, batch, train


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(6, 6)
        self.count = 0

    def forward(self, x):
        self.count += 1
        return [*map(super().forward, x)] if isinstance(x, list) else super().forward(x)


@pytest.mark.parametrize(("trainable", "counts"), [([3], [1, 1, 1, 2]), ([0, 3], [2, 2, 2, 2])])
def test_only_blocks_that_backward_reaches_are_replayed(trainable, counts, device):
    model = nn.Sequential(*(checkpoint_wrapper(Counting().requires_grad_(i in trainable)) for i in range(4))).to(device)
    for step in (1, 2):
        backward(model(batch(model, grad=False)))
        assert [layer.count for layer in model] == [step * count for count in counts]


def test_lists_of_tensors_are_replayed_once():
    model = checkpoint_wrapper(Counting())
    backward(*model([batch(model), batch(model)]))
    assert model.count == 2


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, disable_checkpointing])
def test_forward_runs_once_when_switched_off(context):
    model = checkpoint_wrapper(Counting())
    with context():
        y = model(batch(model))
    if y.requires_grad:
        backward(y)
    assert model.count == 1


def calls():
    train(model := checkpoint_wrapper(Counting()))
    return model.count


def test_switches_nest_decorate_and_survive_an_exception():
    off = disable_checkpointing()(calls)
    with pytest.raises(KeyError), disable_checkpointing():
        with enable_checkpointing():
            assert (calls(), off(), off(), calls()) == (2, 1, 1, 2)
        assert (calls(), enable_checkpointing()(calls)()) == (1, 2)
        raise KeyError
    assert calls() == 2


def test_switches_are_per_thread():
    with disable_checkpointing(), ThreadPoolExecutor(1) as pool:
        assert (pool.submit(calls).result(), calls()) == (2, 1)


def test_the_replay_of_nested_blocks_ignores_the_switch_around_backward():
    model, seen = checkpoint_wrapper(nn.Sequential(checkpoint_wrapper(nn.Linear(6, 6)), nn.Tanh())), Log()
    model[0].register_forward_pre_hook(lambda *_: seen.append((is_checkpointing(), is_recomputing())))
    y = model(batch(model))
    with disable_checkpointing():
        backward(y)
    assert seen == [(True, False), (True, True)]
    assert not (is_checkpointing() or is_recomputing())
