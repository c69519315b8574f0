"""`verify` reports the first difference, and leaves the model as it was."""

import itertools

import pytest
import torch
from torch import nn

from ckptwrap import checkpoint_wrapper, is_checkpointing, is_recomputing, verify
from ckptwrap.chunked.head import ChunkedHead
from ckptwrap.modules.routing import attach
from tests.oracle import WIDTH, Custom, batch, block, every_keep, frozen, train


@every_keep
def test_an_exact_model_passes_and_is_left_as_it_was(keep, device):
    model = checkpoint_wrapper(block(nn.BatchNorm1d(WIDTH), nn.Dropout()).to(device), keep=keep)
    train(model)
    x = batch(model)

    def state():
        return frozen([model.state_dict(), [p.grad for p in model.parameters()], x.grad, torch.get_rng_state()])

    before = state()
    result = verify(model, lambda: model(x).sum())
    assert result and "identical" in str(result)
    assert state() == before and not model._forward_hooks


FAULTS = {
    "output['side'][0]": lambda self, hidden: (hidden.sin(), hidden + is_checkpointing()),
    "gradient of 'first.bias'": lambda self, hidden: ((hidden + is_recomputing()).sin(), hidden),
    "buffer 'seen'": lambda self, hidden: (hidden.sin(), self.seen.add_(is_checkpointing()) * 0),
    "generator": lambda self, hidden: (hidden.sin(), torch.rand(1 + is_checkpointing())[:0]),
    "the step fails": lambda self, hidden: (hidden[is_recomputing() :].sin(), hidden),
}


@pytest.mark.parametrize("report", FAULTS)
def test_it_names_what_differs(report):
    def body(self, x):
        main, side = FAULTS[report](self, self.first(x))
        return {"main": main, "side": [side]}

    model = checkpoint_wrapper(Custom(body, {"seen": torch.zeros(1)}))
    x = batch(model)
    result = verify(model, lambda: model(x)["main"].sum())
    assert not result and report in str(result) and "differ too" not in str(result)


def test_a_chunked_loss_need_only_agree_to_rounding():
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 50))
    attach(model[1], ChunkedHead(1))
    x, labels = batch(model, 300, WIDTH), torch.randint(50, (300,))
    result = verify(model, lambda: nn.functional.cross_entropy(model(x), labels))
    assert result and "rounding" in str(result)


def test_a_step_must_return_its_loss():
    with pytest.raises(TypeError, match="must return the loss"):
        verify(block(), lambda: None)


def test_a_step_that_does_not_repeat_itself_is_named_as_the_cause():
    model = checkpoint_wrapper(block())
    x, turns = batch(model), itertools.count(1)
    result = verify(model, lambda: model(x).sum() * next(turns))
    assert not result and "two steps without it differ too" in str(result)


def test_an_int_that_counts_replays_is_named():
    def body(self, x):
        self.calls += 1
        return self.first(x).sin()

    model = checkpoint_wrapper(Custom(body, calls=0))
    assert "the int 'calls' ends at 2, not 1" in str(verify(model, lambda: model(torch.ones(WIDTH)).sum()))
    assert model.calls == 0
