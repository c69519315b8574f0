"""What goes into a forward and what comes out."""

import collections
import dataclasses
import types

import pytest
import torch
from torch import nn

from ckptwrap import checkpoint_wrapper
from tests.oracle import WIDTH, Custom, agree, backward, batch, block, every_keep, train

pytestmark = every_keep
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    left: object
    right: object


@dataclasses.dataclass(slots=True)
class Slotted:
    left: object
    right: object


BOXES = {
    "list": (lambda a, b: [a, [b]], lambda box: (box[0], box[1][0])),
    "dict": (lambda a, b: {"a": a, 3: {"b": b}}, lambda box: (box["a"], box[3]["b"])),
    "deque": (lambda a, b: collections.deque([a, b]), tuple),
    "user_dict": (lambda a, b: collections.UserDict(a=a, b=b), lambda box: (box["a"], box["b"])),
    "namespace": (lambda a, b: types.SimpleNamespace(left=a, right=b), lambda box: (box.left, box.right)),
    **{cls.__name__: (cls, lambda box: (box.left, box.right)) for cls in (Pair, Record, Slotted)},
}


@pytest.mark.parametrize("kind", BOXES)
def test_gradients_pass_through_containers_both_ways(kind, keep, device):
    pack, unpack = BOXES[kind]

    def body(self, *, box):
        a, b = unpack(box)
        return pack(self.first(a).sin() * b, self.second(b).sin())

    def run(model):
        a, b = batch(model), batch(model)
        result = model(box=pack(a.exp(), b))
        backward(*unpack(result))
        return type(result).__name__, unpack(result), a.grad, b.grad

    agree(Custom(body), run, keep=keep, device=device)


def test_weights_train_when_no_input_requires_grad(keep, device):
    agree(block(), lambda model: backward(model(batch(model, grad=False))), keep=keep, device=device)


def test_frozen_block_on_data_returns_no_graph(keep):
    assert not checkpoint_wrapper(block().requires_grad_(False), keep=keep)(torch.ones(WIDTH)).requires_grad


def test_unused_and_plain_outputs_are_left_alone(keep, device):
    def body(self, x, passed):
        hidden = self.first(x).sin()
        return hidden, self.second(x).sin(), hidden.argmax(), passed, None, "text"

    def run(model):
        result = model(batch(model), passed := batch(model))
        backward(result[0])
        assert model.second.weight.grad is None and result[3] is passed
        return result

    agree(Custom(body), run, keep=keep, device=device)


def test_one_tensor_passed_three_times_stays_one(keep, device):
    def run(model):
        x = batch(model, 4, 2, WIDTH)
        backward(*model(x, x, x))
        return x.grad

    agree(nn.MultiheadAttention(WIDTH, 2, dropout=0.2), run, keep=keep, device=device)


def test_caller_may_overwrite_the_output(keep, device):
    agree(
        nn.Sequential(block(), nn.ReLU(inplace=True)),
        lambda m: train(m, 2, 3, WIDTH),
        at=["0"],
        keep=keep,
        device=device,
    )


@pytest.mark.parametrize("write", [lambda x: x.mul_(2), lambda x: x.data.mul_(2)], ids=["seen", "through_data"])
def test_forward_may_overwrite_its_input(write, keep, device):
    def body(self, x):
        write(x)
        return self.first(x + 1).sin()

    def run(model):
        x = batch(model)
        backward(model(hidden := x * 3))
        return hidden, x.grad

    agree(Custom(body), run, keep=keep, device=device)


def test_a_write_to_one_input_shows_in_its_alias(keep, device):
    def body(self, x, alias):
        x.mul_(2)
        return self.first(alias + 1).sin()

    def run(model):
        hidden = (x := batch(model)) * 3
        backward(model(hidden, hidden.view(-1, WIDTH)))
        return x.grad

    agree(Custom(body), run, keep=keep, device=device, replays=False)


def test_containers_that_forward_changes_change_once(keep, device):
    def body(self, state, earlier):
        earlier.append(self.first(state["x"]).sin())
        state["x"] = self.second(torch.stack(earlier).sum(0)).sin()

    def run(model):
        state, earlier = {"x": batch(model)}, []
        for _ in range(3):
            model(state, earlier)
        backward(state["x"])
        return state, earlier

    agree(Custom(body), run, keep=keep, device=device)


@pytest.mark.filterwarnings("ignore:`keep` has no effect.*it ran no operator")
def test_keywords_of_torch_checkpoint_reach_a_wrapped_module(keep):
    names = ("use_reentrant", "preserve_rng_state", "context_fn", "debug", "function", "module", "keep")
    model = checkpoint_wrapper(Custom(lambda self, **given: given), keep=keep)
    assert model(**dict.fromkeys(names, 1)) == dict.fromkeys(names, 1)


def test_sparse_complex_and_empty_tensors(keep, device):
    def body(self, x, adjacency):
        hidden = torch.sparse.mm(adjacency, self.first(x).sin())
        spectrum = torch.fft.rfft(hidden)
        return (spectrum * spectrum.conj()).real.sum() + self.second(x[:0]).sin().sum()

    def run(model):
        backward(model(x := batch(model), torch.eye(5, device=device).to_sparse()))
        return x.grad

    agree(Custom(body), run, keep=keep, device=device)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_recurrent_layers_on_packed_sequences(layer, keep, device):
    def run(model):
        x = batch(model, 4, 3, WIDTH)
        backward(model(nn.utils.rnn.pack_padded_sequence(x, [2, 4, 3], enforce_sorted=False))[0].data)
        return x.grad, backward(model(x)[0])

    agree(layer(WIDTH, 4, 2, dropout=0.3 * (device.type == "cpu")), run, keep=keep, device=device)


@pytest.mark.parametrize("can_be_copied", [True, False])
def test_an_iterator_gives_the_replay_the_same_items(can_be_copied, keep):
    def run(model):
        gains = iter([1, 2, 3]) if can_be_copied else (gain for gain in [1, 2, 3])
        backward(model(batch(model), gains))
        return list(gains)

    agree(Custom(lambda self, x, gains: (self.first(x) * next(gains)).sin()), run, keep=keep, replays=can_be_copied)
