"""Where the unwrapped model's bits cannot be had, the error names the module and the cause."""

import numpy as np
import pytest
import torch
from torch import nn

from ckptwrap import CheckpointError, apply_checkpointing, checkpoint_wrapper, is_checkpointing, is_recomputing
from tests.oracle import WIDTH, Custom, agree, backward, batch, block, every_keep, frozen, train


@pytest.mark.parametrize(
    ("cause", "later"),
    [("shape", lambda x: x[:2].sin()), ("dtype", lambda x: x.double().sin()), ("count", lambda x: x)],
)
def test_a_replay_that_saves_other_tensors(cause, later, device):
    def body(self, x):
        return (later if is_recomputing() else torch.sin)(self.first(x))

    model = nn.Sequential(*(Custom(body) for _ in range(2))).to(device)
    y = apply_checkpointing(model)(batch(model))
    with pytest.raises(CheckpointError, match=rf"'1' \(Custom\).*in {cause}"):
        backward(y)


@every_keep
@pytest.mark.parametrize("earlier_steps", [0, 2])
@pytest.mark.parametrize("what", ["input", "parameter"])
@pytest.mark.filterwarnings("ignore:`keep` has no effect.*it ran no operator")
def test_a_change_in_place_before_backward(what, earlier_steps, keep, device):
    model = checkpoint_wrapper(Custom(lambda self, x: (x + self.first.bias).sin()).to(device), keep=keep)
    for _ in range(earlier_steps):
        train(model)
    y = model(x := batch(model, grad=False))
    (x if what == "input" else model.first.bias).detach().add_(1)
    with pytest.raises(CheckpointError, match=f"Custom.*{what}.*in place"):
        backward(y)


@every_keep
@pytest.mark.filterwarnings("ignore:`keep` has no effect.*it ran no operator")
def test_a_batch_that_numpy_overwrites_is_never_silently_wrong(keep):
    model, data = Custom(lambda self, x: (x + self.first.bias).sin()), np.ones(WIDTH, np.float32)
    y = checkpoint_wrapper(model, keep=keep)(torch.from_numpy(data))
    data += 1
    with pytest.raises(CheckpointError, match="in place"):
        backward(y)


@every_keep
def test_what_plain_autograd_refuses_is_refused(keep):
    model = checkpoint_wrapper(Custom(lambda self, x: self.first(x).exp().add_(1)), keep=keep)
    with pytest.raises(CheckpointError, match="inplace"):
        train(model)


@every_keep
def test_an_error_in_forward_is_the_callers_own(keep):
    def run(model):
        with pytest.raises(ZeroDivisionError):
            model(batch(model), 0)
        assert not is_checkpointing()
        return train(model)

    agree(Custom(lambda self, x, parts=1: self.first(x).sin() * (1 / parts)), run, keep=keep)


def test_an_error_in_the_replay_leaves_the_model_as_it_was():
    def body(self, x):
        hidden = self.norm(torch.dropout(self.first(x), 0.5, True))
        if is_recomputing():
            raise KeyError("lost")
        return hidden.sin()

    model = checkpoint_wrapper(Custom(body, norm=nn.BatchNorm1d(WIDTH)))
    with torch.autocast("cpu"):
        y = model(batch(model))
    model.eval()
    before = frozen([model.state_dict(), torch.get_rng_state()])
    with pytest.raises(CheckpointError, match=r"Custom raised KeyError"):
        backward(y)
    assert frozen([model.state_dict(), torch.get_rng_state()]) == before
    assert not (model.norm.training or is_recomputing() or torch.is_autocast_enabled("cpu"))


@every_keep
def test_a_second_backward_needs_a_retained_graph(keep):
    model = checkpoint_wrapper(block(), keep=keep)
    backward(y := model(batch(model)))
    with pytest.raises(RuntimeError, match="second time"):
        backward(y)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError, torch.OutOfMemoryError])
def test_an_interrupt_or_a_lack_of_memory_in_the_replay_keeps_its_type(kind):
    def body(self, x):
        if is_recomputing():
            raise kind
        return self.first(x).sin()

    model = checkpoint_wrapper(Custom(body))
    with torch.autocast("cpu"):
        y = model(batch(model))
    with pytest.raises(kind):
        backward(y)
    assert not (is_recomputing() or is_checkpointing() or torch.is_autocast_enabled("cpu"))


@every_keep
@pytest.mark.filterwarnings("ignore:`keep` has no effect.*it ran no operator")
def test_a_fused_optimizer_step_is_noticed_only_before_backward(keep):
    model = checkpoint_wrapper(Custom(lambda self, x: (x + self.first.bias).sin()), keep=keep)
    optimizer = torch.optim.SGD(model.parameters(), fused=True)
    for _ in range(2):
        train(model), optimizer.step()
    y = model(batch(model))
    optimizer.step()
    with pytest.raises(CheckpointError, match=r"parameter.*in place"):
        backward(y)
