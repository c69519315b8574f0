"""What a wrapped module holds can wait in host memory or on disk."""

import pytest
import torch
from torch import nn

from ckptwrap import apply_checkpointing, offload
from tests.offload.helpers import BYTES, blocks, gradients
from tests.offload.test_devices import FarDevice
from tests.oracle import Storages, agree, backward, batch, counted, every_keep, frozen

pytestmark = every_keep


@pytest.mark.parametrize("options", [{"offload_to_cpu": True}, {"offload": "disk"}], ids=["cpu", "disk"])
def test_results_are_exact(options, keep, device):
    def run(model):
        y = model(x := batch(model, 256, 128))
        backward(y, retain_graph=True)
        backward(y)
        return x.grad

    model = blocks(3)
    model[1].insert(1, nn.Dropout())
    with counted(offload, "put") as puts:
        agree(model, run, at="012", keep=keep, device=device, **options)
    assert puts


@pytest.mark.usefixtures("no_gc")
def test_inputs_leave_memory_for_the_disk(keep, device, tmp_path):
    model, watch = apply_checkpointing(blocks(4).to(device), keep=keep, offload=tmp_path), Storages()
    hidden = batch(model, 256, 128)
    for part in model:
        hidden = part(watch(hidden * 2))
    offload.put([], str(tmp_path))  # waits for the last write
    assert watch.alive == 0
    backward(hidden)


@pytest.mark.filterwarnings("ignore:`keep` has no effect.*has a Far for a weight")
def test_inputs_leave_another_device(keep):
    with FarDevice() as mode:
        model, x = blocks(3).to("meta"), torch.randn(256, 128).to("meta")
        expected = gradients(model, model(x))
        found = gradients(model, apply_checkpointing(model, keep=keep, offload_to_cpu=True)(x))
        assert mode.bytes_out >= 3 * BYTES
    assert frozen([grad.held for grad in found]) == frozen([grad.held for grad in expected])
