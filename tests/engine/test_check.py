"""A replay that computes other values raises before the optimizer steps. One that only rounds otherwise does not."""

import copy
import dataclasses
import functools
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils import dlpack

import ckptwrap
from benchmarks import yardstick
from ckptwrap import ReplayError, apply_checkpointing, checkpoint, checkpoint_wrapper, is_recomputing
from ckptwrap.engine.check import fingerprint, sampling, waiting
from tests.oracle import WIDTH, Custom, agree, backward, batch, block, counted, every_keep, train

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


@pytest.fixture(params=["at once", "queued"], autouse=True)
def is_queued(request, monkeypatch):
    """Queued, a CPU's samples take the path of a GPU's."""
    if request.param == "queued":
        monkeypatch.setattr(waiting, "is_queued", lambda _: True)
    return request.param == "queued"


def unrepeated(shape):
    """Uniform numbers that no replay gets again. torch's own would be kept for it, if another thread were alive."""
    return torch.from_numpy(np.random.default_rng().random(shape, np.float32))


FAULTS = {
    "gain": lambda hidden: (hidden * (1 - is_recomputing() / 2)).sin(),
    "mask": lambda hidden: (hidden * (unrepeated(hidden.shape) > 0.5).to(hidden)).sin(),
    "last mask": lambda hidden: hidden * (unrepeated(hidden.shape) > 0.5).to(hidden),
}


def faulty(fault="gain", **options):
    model = nn.Sequential(*(Custom(lambda self, x: FAULTS[fault](self.first(x))) for _ in range(2)))
    return apply_checkpointing(model, **options)


@every_dtype
@pytest.mark.parametrize("fault", FAULTS)
def test_other_values_raise_on_every_step(fault, dtype, device):
    model = faulty(fault).to(device, dtype)
    for _ in range(3):
        with pytest.raises(ReplayError, match=r"'1' \(Custom\) computed other values.*check_replay=False"):
            train(model, 64, WIDTH)


def test_a_fault_in_a_branch_that_adds_nothing_yet_is_found():
    def body(self, x):
        hidden = FAULTS["gain"](self.first(x))
        return (x + self.second(hidden)).sin().sin().sin()

    model = checkpoint_wrapper(Custom(body))
    nn.init.zeros_(model.second.weight)
    with pytest.raises(ReplayError, match="other values"):
        train(model)


@pytest.mark.parametrize("keep", [None, ()])
def test_weights_that_are_clipped_through_data_on_a_later_step(keep, device):
    model = apply_checkpointing(nn.Sequential(*(block() for _ in range(3))).to(device), keep=keep)
    for _ in range(2):
        train(model)
    y = model(batch(model))
    for weight in model.parameters():
        weight.data.clamp_(-0.05, 0.05)
    with pytest.raises(ReplayError, match="other values"):
        backward(y)


def test_a_write_that_the_recorder_cannot_see():
    def body(self, x):
        dlpack.from_dlpack(dlpack.to_dlpack((hidden := self.first(x) * 2).detach())).clamp_(-0.1, 0.1)
        return hidden.sin()

    with pytest.raises(ReplayError, match="other values"):
        train(checkpoint_wrapper(Custom(body), keep=()))


def test_an_optimizer_inside_backward_does_not_step_on_wrong_gradients():
    model = faulty()
    before = copy.deepcopy(model.state_dict())
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(lambda _, own=torch.optim.SGD([weight], 0.1): own.step())  # noqa: B008
    with pytest.raises(ReplayError):
        train(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_the_host_waits_once_in_a_backward(is_queued):
    def body(self, x):
        return self.second(self.first(x).sin().float().sin()).sin()

    model = apply_checkpointing(nn.Sequential(*(Custom(body) for _ in range(4))))
    checkpoint_wrapper(model[0], keep=())
    with counted(waiting, "read") as reads:
        for _ in range(3):
            with torch.autocast("cpu"):
                y = model(batch(model))
            backward(y)
    assert len(reads) == 3 * is_queued


def test_the_check_can_be_turned_off():
    x = batch(model := faulty(check_replay=False))
    backward(model(x))
    backward(checkpoint(FAULTS["gain"], x, check_replay=False))
    with pytest.raises(ReplayError):
        backward(checkpoint(FAULTS["gain"], x))
    with pytest.raises(ReplayError):
        backward(apply_checkpointing(model)(x))
    unchecked = pickle.loads(pickle.dumps(checkpoint_wrapper(block(), check_replay=False)))
    with counted(fingerprint.Fingerprint, "check") as checks:
        train(unchecked)
    assert not checks and vars(ckptwrap.remove_checkpointing(unchecked)).keys() == vars(block()).keys()


def trains_quietly(middle, dtype=torch.float32, rows=256):
    model = nn.Sequential(nn.Linear(64, 64), Custom(lambda self, x: middle(x)), nn.Linear(64, 64), nn.Tanh()).to(dtype)
    checkpoint_wrapper(model)
    with counted(fingerprint.Fingerprint, "check") as checks:
        for _ in range(8):
            train(model, rows, 64)
    assert len(checks) >= 8


@every_dtype
def test_sums_in_another_order_are_no_error(dtype):
    def summed(x):
        parts = torch.stack([x.roll(shift, 1) for shift in range(32)])[unrepeated(32).argsort()]
        return (functools.reduce(torch.add, parts) / 6).float().softmax(-1).to(dtype) * 64

    trains_quietly(summed, dtype)


@every_dtype
@pytest.mark.parametrize("rows", [64, 2048])
@pytest.mark.parametrize("layout", ["masked", "sorted"])
def test_a_few_tokens_that_go_to_another_expert_are_no_error(layout, rows, dtype):
    def experts(x):
        chosen = torch.arange(rows) * 7 % 8
        chosen[unrepeated(rows).argsort()[: 2 + rows // 200]] = 0
        gains = (chosen[:, None] + 1).to(x)
        if layout == "masked":
            return (x * gains).tanh()
        order = chosen.argsort(stable=True)
        weights = x[:, 0].sigmoid()[order]
        return ((x[order] * gains[order]).tanh() * weights[:, None])[order.argsort()]

    trains_quietly(experts, dtype, rows)


def test_overflow_is_no_error():
    trains_quietly(lambda x: (x * 6e4 * (1 + 2**-10 * is_recomputing())).square().tanh(), torch.float16)


def test_blank_tensors_that_a_function_saves_are_no_error():
    class WithScratch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(unrepeated(x.shape), (9 * unrepeated(1)[0]).long())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad + 0 * len(ctx.saved_tensors)

    trains_quietly(WithScratch.apply)


@given(st.lists(st.integers(1, 40), max_size=4), st.randoms(), st.booleans())
def test_a_sample_has_only_its_tensors_own_elements(shape, draw, is_sliced):
    whole = torch.full([2 * size + 1 for size in shape][-3:], torch.nan)
    tensor = whole[tuple(slice(1, None, 2) if is_sliced else slice(1, size // 2 + 1) for size in whole.shape)]
    tensor.copy_(torch.rand(tensor.shape))
    tensor = tensor.permute(draw.sample(range(tensor.dim()), tensor.dim()))
    on_device = sampling.sample_on_device([tensor])[0].view(torch.float32).numpy()
    assert np.isfinite(on_device).all() and on_device.tobytes() == sampling.sample_in_host_memory(tensor)


def later(write):
    def body(self, x, is_due):
        hidden = self.first(x).tanh()
        if is_due:
            write(self, hidden)
        return self.second(hidden).sin()

    steps = iter(range(99))
    return Custom(body, {"usage": torch.zeros(2**14, dtype=torch.long)}), lambda m: backward(
        m(batch(m), next(steps) % 3 == 2)
    )


def count_usage(self, hidden):
    self.usage.data[:WIDTH] += (hidden > 0).sum(0)


def rescale_all(self, hidden):
    for weight in self.second.parameters():
        weight.data.mul_(0.5)


@every_keep
@pytest.mark.parametrize("write", [count_usage, rescale_all, lambda self, _: self.second.weight.data.mul_(0.5)])
def test_a_write_through_data_that_begins_on_a_later_step(write, keep):
    agree(*later(write), keep=keep)


@pytest.mark.parametrize("keeps_the_source", [True, False])
def test_pointing_a_new_tensor_at_a_saved_one_is_no_write(keeps_the_source):
    def body(self, x):
        shift = x.detach() + 1
        first, alias = shift * x, shift.new_empty(0).set_(shift)
        if not keeps_the_source:
            del shift
        return self.first(first + alias * x).sin()

    agree(Custom(body), keep=())


@pytest.mark.parametrize("inner", [None, ()])
@pytest.mark.parametrize("where", ["outer", "inner"])
@pytest.mark.parametrize("kind", [torch.OutOfMemoryError, MemoryError])
@pytest.mark.filterwarnings("ignore:`keep` has no effect.*inside another checkpointed call")
def test_a_lack_of_memory_in_a_nested_replay_keeps_its_type(kind, where, inner):
    def failing(self, x, place):
        if place == where and is_recomputing():
            raise kind("no room")
        return self.first(x).sin()

    nested = checkpoint_wrapper(Custom(lambda self, x: failing(self, x, "inner")), keep=inner)
    model = checkpoint_wrapper(Custom(lambda self, x: self.nested(failing(self, x, "outer")), nested=nested))
    with pytest.raises(kind):
        train(model)


def test_scripting_a_wrapped_model_says_what_to_do():
    with pytest.raises(ckptwrap.CheckpointError, match="remove_checkpointing"):
        torch.jit.script(nn.Sequential(checkpoint_wrapper(block())))


@pytest.mark.parametrize("way", ["fit", "plan", "autofit"])
def test_a_plan_checks_replays_unless_it_is_told_not_to(way):
    def planned(**options):
        model = ckptwrap.remove_checkpointing(faulty())
        x = batch(model, 256, WIDTH)
        if way == "autofit":
            return ckptwrap.autofit(model, "1 MiB", **options)(x)
        plan = ckptwrap.fit(
            model, lambda: model(x).sum(), "1 MiB", progress=False, check_replay=way == "fit" and not options
        )
        blocks = tuple(dataclasses.replace(block, wrapped=True) for block in plan.blocks)
        return dataclasses.replace(plan, blocks=blocks).apply(model, **options)(x)

    backward(planned(check_replay=False))
    with pytest.raises(ReplayError, match="check_replay=False"):
        backward(planned())


def reordered(x):
    return functools.reduce(torch.add, torch.stack([x.roll(shift, 1) for shift in range(8)])[unrepeated(8).argsort()])


class Reordered(torch.autograd.Function):
    """A sum in another order on each run, in a dtype that nothing is saved in."""

    @staticmethod
    def forward(ctx, x, dtype):
        return reordered(x.to(dtype)).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


MAGNIFIERS = {
    "sharp attention": lambda h: ((h @ h.roll(1, 1).T) * 2).softmax(-1) @ h,
    "a mean near zero": lambda h: h * torch.rsqrt(1 - h.mean(-1, keepdim=True).square()),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("magnify", MAGNIFIERS.values(), ids=MAGNIFIERS)
def test_rounding_that_later_operators_magnify_is_no_error(magnify, dtype):
    trains_quietly(lambda x: magnify(F.layer_norm(Reordered.apply(x, dtype), [64])), dtype, 64)


def test_rounding_in_a_dtype_that_is_not_saved_is_no_error():
    trains_quietly(lambda x: Reordered.apply(x, torch.bfloat16).tanh())


def test_a_fault_after_a_kernel_that_rounds_otherwise_is_still_found():
    with pytest.raises(ReplayError, match="other values"):
        trains_quietly(lambda x: FAULTS["gain"](Reordered.apply(x, torch.float32).tanh()))


def test_a_buffer_that_is_filled_in_part_is_no_error():
    def padded(x):
        buffer = unrepeated((4 * len(x), 64))  # as `torch.empty` may be
        buffer[: len(x)] = x.sin()
        return F.silu(buffer)[: len(x)]

    trains_quietly(padded)


def test_the_samples_of_later_steps_take_no_new_memory(is_queued):
    model = apply_checkpointing(nn.Sequential(*(block() for _ in range(4))))
    x = batch(model, 64, WIDTH)
    backward(model(x))
    assert len({yardstick.peak_bytes(model, lambda: model(x).sum()) for _ in range(6)}) == 1
