import json
import threading

import pytest
import torch

import ckptwrap
from benchmarks import yardstick
from tests.planning.models import Net, peak, step_for, wrapped_names


@pytest.mark.parametrize(
    "wrap", [lambda m: m, ckptwrap.apply_checkpointing, lambda m: ckptwrap.apply_checkpointing(m, keep="matmul")]
)
def test_peak_is_the_yardsticks_and_its_owners_add_up(wrap, device):
    plain, model = Net().to(device), wrap(Net().to(device))
    wrapped = wrapped_names(model)
    profile = ckptwrap.profile(model, step_for(model))
    assert profile.peak_bytes == pytest.approx(peak(model, step_for(model)), rel=0.002)
    assert profile.unwrapped_peak_bytes == pytest.approx(peak(plain, step_for(plain)), rel=0.002)
    assert sum(profile.at_peak.values()) == pytest.approx(profile.peak_bytes, rel=0.01)
    assert wrapped_names(model) == wrapped


def test_operators_carry_bytes_and_flops_and_names_that_keep_takes():
    model = Net(depth=2)
    step = step_for(model)
    block = json.loads(json.dumps(ckptwrap.profile(model, step).to_dict()))["blocks"][0]
    (up,) = (operator for operator in block["operators"] if operator["name"] == "mlp.0:addmm#0")
    assert (up["flops"], up["saved_bytes"]) == (2 * 256 * 32 * 128, 256 * 128 * 4)

    ckptwrap.checkpoint_wrapper(model.blocks[0], keep=())
    everything = yardstick.flops(step)
    ckptwrap.checkpoint_wrapper(model.blocks[0], keep=up["name"])
    assert everything - yardstick.flops(step) == up["flops"]


def test_owners_count_no_input_that_a_chain_has_dropped():
    model = torch.nn.Sequential(*(torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh()) for _ in range(16)))
    ckptwrap.GradientCheckpointer().apply_checkpointing(model)
    profile = ckptwrap.profile(model, lambda: model(torch.ones(512, 64)).repeat(1, 32).tanh().sum())
    assert sum(profile.at_peak.values()) == max(profile.memory)


def test_another_thread_does_not_add_a_first_calls_dropout_masks():
    model, done = Net(), threading.Event()
    (thread := threading.Thread(target=done.wait)).start()  # as in a notebook
    try:
        profile = ckptwrap.profile(model, step_for(model))
    finally:
        done.set()
        thread.join()
    assert profile.peak_bytes == pytest.approx(peak(model, step_for(model)), rel=0.002)
