import pytest
import torch

import ckptwrap
from ckptwrap import _compat
from tests.adaptive.loops import loss_of, net, one_call, run, tokens


def in_forward(model, error):
    def fail(*_):
        raise error

    with model.head.register_forward_hook(fail):
        one_call(model)


def in_backward(model, error):
    def fail(_):
        raise error

    with model.blocks[2].qkv.weight.register_hook(fail):
        one_call(model)


def settled():
    model = ckptwrap.autofit(net(), 0.7, minimize="flops")
    return model, run(model, [one_call] * 4)[-1].peak


@pytest.mark.parametrize("fail", [in_forward, in_backward])
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_the_error_passes_through_and_later_steps_run_with_less(fail, error):
    model, peak = settled()
    for _ in range(2):
        with pytest.raises(RuntimeError) as raised:
            fail(model, error)
        assert raised.value is error
        retry, *later = run(model, [one_call] * 3)
        assert retry.peak <= later[0].peak <= 0.8 * peak and later[1].peak <= 0.8 * peak
        peak = later[1].peak
    assert "out of memory" in str(ckptwrap.status(model))


@pytest.mark.parametrize("fail", [in_forward, in_backward])
def test_another_error_changes_nothing(fail):
    model, peak = settled()
    with pytest.raises(KeyError):
        fail(model, KeyError())
    assert run(model, [one_call])[0].peak == peak


def test_a_retry_from_the_handler_of_an_error_in_the_loss():
    model, peak = settled()
    try:
        raise torch.OutOfMemoryError("CUDA out of memory.", loss_of(model))  # which stays alive
    except torch.OutOfMemoryError:
        assert run(model, [one_call])[0].peak < 0.8 * peak


def test_accelerate_finds_a_batch_size_without_the_budget_being_worn_down():
    accelerate = pytest.importorskip("accelerate")
    model = ckptwrap.autofit(net(), "4 MiB", minimize="flops")

    def limit(_module, args):
        if args[0].shape[1] > 128:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    @accelerate.find_executable_batch_size(starting_batch_size=300)
    def train(length):
        for _ in range(3):
            model(batch := tokens(length), batch).backward()

    model.head.register_forward_pre_hook(limit)
    train()
    assert 0.6 < ckptwrap.status(model).peak_bytes / 2**22 < 0.8


class Allocator:
    """Stands in for an accelerator's counters."""

    def __init__(self, monkeypatch):
        self.peak = self.failures = 0
        monkeypatch.setattr(_compat, "allocator_counts", lambda _: AllocatorCounts(0, self.peak, 0, self.failures))


AllocatorCounts = _compat.allocator.AllocatorCounts


def test_an_accelerator_tells_of_a_failure_outside_the_model(monkeypatch):
    model, peak = settled()
    allocator = Allocator(monkeypatch)
    loss_of(model)
    allocator.failures += 1
    assert run(model, [one_call])[0].peak < 0.8 * peak


def test_an_accelerators_own_peak_is_heeded_on_steps_that_are_not_measured(monkeypatch):
    model, peak = settled()
    allocator, budget = Allocator(monkeypatch), ckptwrap.status(model).budget_bytes
    loss = loss_of(model)
    allocator.peak = int(1.2 * budget)
    with pytest.warns(UserWarning, match="over the budget"):
        loss.backward()
    assert ckptwrap.status(model).peak_bytes == allocator.peak
    assert run(model, [one_call] * 2)[1].peak <= peak - 0.15 * budget
