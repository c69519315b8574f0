"""`keep=` skips the work of what it keeps, and changes no result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ckptwrap import checkpoint_wrapper
from tests.oracle import WIDTH, Custom, agree, backward, batch, block, train

PRODUCT = 2 * 5 * WIDTH * WIDTH


def backward_flops(model, *shape):
    y = model(batch(model, *shape))
    with FlopCounterMode(display=False) as counter:
        backward(y)
    return counter.get_total_flops()


def two_products():
    return Custom(lambda self, x: self.second(self.first(x).sin()).sin())


@pytest.mark.parametrize(
    ("keep", "replayed"),
    [(None, 2), ((), 2), ("attention", 2), ("matmul", 0), ("first", 1), ("second:addmm#0", 1), (["first", "sec*"], 0)],
)
@pytest.mark.filterwarnings("ignore:`keep` has no effect.*no operator that 'attention' names")
def test_kept_products_are_not_computed_again(keep, replayed, device):
    model = two_products().to(device)
    plain = backward_flops(model)
    checkpoint_wrapper(model, keep=keep)
    assert [backward_flops(model) - plain for _ in range(2)] == [replayed * PRODUCT] * 2


def test_kept_convolutions_are_not_computed_again(device):
    model = nn.Sequential(nn.Conv1d(2, 2, 3), nn.GELU()).to(device)
    plain = backward_flops(model, 1, 2, 9)
    assert backward_flops(checkpoint_wrapper(model, keep=()), 1, 2, 9) > plain
    assert backward_flops(checkpoint_wrapper(model, keep="convolution"), 1, 2, 9) == plain


def test_work_that_only_feeds_a_kept_result_is_skipped():
    model = Custom(lambda self, x: self.norm(self.first(x) + 1).sin(), norm=nn.Softmax(-1))
    plain = backward_flops(model)
    assert backward_flops(checkpoint_wrapper(model, keep="norm")) == plain


def test_draws_after_a_kept_random_operator(device):
    model = Custom(lambda self, x: F.dropout(self.drop(self.first(x)).sin()).sin(), drop=nn.Dropout())
    agree(model, keep="drop", device=device)


def test_writing_in_place_to_a_kept_result(device):
    def body(self, x):
        hidden = self.first(x)
        before = (hidden + 1).sin()
        hidden += self.second(x)
        return hidden.sin() * before

    agree(Custom(body), keep="matmul", device=device)


def test_a_write_that_no_operator_shows():
    def body(self, x):
        hidden = self.first(x)
        hidden.detach().numpy()[:] *= 2
        return hidden.sin().sin()

    agree(Custom(body), keep=())


def test_another_batch_size_uses_the_same_names(device):
    agree(two_products(), lambda model: (train(model), train(model, 2, 3, WIDTH)), keep="first:addmm#0", device=device)


def test_a_name_that_matches_nothing_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'matmul'"):
        checkpoint_wrapper(two_products(), keep="matmuls")
    with pytest.raises(TypeError, match="string"):
        checkpoint_wrapper(two_products(), keep=[torch.mm])


@pytest.mark.parametrize(
    ("cause", "middle", "keep"),
    [
        ("ran no operator that 'convolution' names", nn.Tanh, "convolution"),
        ("'1' is a TorchScript module", lambda: torch.jit.script(nn.Tanh()), "matmul"),
        ("the `keep` of an enclosing module", lambda: checkpoint_wrapper(block(), keep="matmul"), ()),
        ("inside another checkpointed call", lambda: checkpoint_wrapper(block(), keep="matmul"), None),
    ],
)
def test_a_keep_that_has_no_effect_is_warned_of_once(cause, middle, keep):
    model = checkpoint_wrapper(block(middle()), keep=keep)
    with pytest.warns(UserWarning, match=cause) as caught:
        train(model), train(model)
    assert len([item for item in caught if "`keep`" in str(item.message)]) == 1
