"""Forwards and backwards on several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
from torch import nn

from ckptwrap import checkpoint_wrapper, is_recomputing
from tests.oracle import WIDTH, Custom, agree, backward, batch, block, every_keep, train

pytestmark = every_keep


def test_backward_on_another_thread(keep, device):
    def run(model):
        with torch.autocast(device.type):
            y = model(batch(model))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(backward, y).result()

    agree(block(nn.BatchNorm1d(WIDTH), nn.Dropout()), run, keep=keep, device=device)


def test_threads_share_a_module(keep, device):
    def run(model):
        def gradients(x):
            return torch.autograd.grad(model(x).sum(), [x, *model.parameters()])

        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(gradients, [batch(model) for _ in range(9)]))

    agree(block(nn.LayerNorm(WIDTH)), run, keep=keep, device=device)


def test_threads_that_draw_in_turn_replay_their_own_masks(keep, device):
    barrier, local = threading.Barrier(2, timeout=20), threading.local()

    def body(self, x):
        for _ in range(3):
            x = F.dropout(x)
            if getattr(local, "waits", 0):  # a GPU replays on a thread of its own
                local.waits -= 1
                barrier.wait()
        return x

    def check(model):
        local.waits = 3
        x = torch.ones(500, device=device, requires_grad=True)
        y = model(x)
        return torch.equal(torch.autograd.grad(y.sum(), x)[0], y)

    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(check, [checkpoint_wrapper(Custom(body), keep=keep) for _ in range(2)]))


def test_what_another_thread_writes_during_a_replay_stays(keep):
    class Progress:
        loaded = 0

    def body(self, x):
        if is_recomputing():
            loader.submit(setattr, progress, "loaded", 7).result()
        return self.first(x).sin()

    progress = Progress()
    with ThreadPoolExecutor(1) as loader:
        loader.submit(int).result()
        train(checkpoint_wrapper(Custom(body, progress=progress), keep=keep))
    assert progress.loaded == (7 if keep is None else 0)  # with `keep`, no Python runs again


def test_an_object_keeps_its_class_in_a_replay_beside_another_thread(keep):
    class Context:
        gain = 1.0

        def __init_subclass__(cls):
            raise AssertionError("a registry would now list it")

    def body(self, x, context):
        context.gain *= {Context: 0.5}[type(context)]
        return (self.first(x) * context.gain).sin()

    def run(model):
        backward(model(batch(model), context := Context()))
        return context.gain, sorted(vars(Context).keys() & {"__getattribute__", "__setattr__", "__delattr__"})

    with ThreadPoolExecutor(1) as loader:
        loader.submit(int).result()
        agree(Custom(body), run, keep=keep)
