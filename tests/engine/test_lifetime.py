"""Activations are dropped, and nothing outlives its use. The cycle collector is off."""

import gc
import weakref

import pytest
import torch
from torch import nn

from ckptwrap import checkpoint_wrapper
from tests.oracle import WIDTH, Custom, Storages, backward, batch, block, every_keep, train

pytestmark = [every_keep, pytest.mark.usefixtures("no_gc")]


class Cache:
    def __init__(self):
        self.keys = []


def watched(watch, keep, device="cpu"):
    def body(self, x, cache=None, store=False):
        hidden = watch(self.norm(self.first(x)).sin())
        if cache is not None:
            cache.keys.append(watch(hidden.cos()))
        if store:
            self.second.loss = watch(hidden.square().mean())
        return self.second(hidden)

    return checkpoint_wrapper(Custom(body, norm=nn.BatchNorm1d(WIDTH)).to(device), keep=keep)


def test_forward_drops_its_activations(keep, device):
    model = watched(watch := Storages(), keep, device)
    y = model(batch(model, grad=False))
    assert (len(watch.references), watch.alive) == (1, 0)
    backward(y, retain_graph=True)
    assert (len(watch.references), watch.alive) == (2 if keep is None else 1, 0)


def test_backward_holds_one_block_at_a_time(keep, device):
    watch, counts = Storages(), []
    hidden = torch.ones(3, WIDTH, device=device)
    for model in [watched(watch, keep, device) for _ in range(4)]:
        hidden = model(watch(hidden * 2))
        hidden.register_hook(lambda _: counts.append(watch.alive))
    backward(hidden)
    assert (counts, watch.alive) == ([4, 3, 2, 1], 0)


@pytest.mark.parametrize("with_backward", [True, False])
@pytest.mark.parametrize("extra", ["nothing", "cache", "stored_loss"])
def test_memory_is_flat_and_all_freed_with_the_module(extra, with_backward, keep, device):
    model = watched(watch := Storages(), keep, device)
    alive = []
    for _ in range(20):
        y = watch(model(watch(batch(model) * 2), Cache() if extra == "cache" else None, extra == "stored_loss"))
        if with_backward:
            backward(y)
        del y
        alive.append(watch.alive)
    assert len(set(alive[1:])) == 1
    watch(model.first.weight)
    module = weakref.ref(model)
    del model
    assert module() is None and watch.alive == 0


@pytest.mark.parametrize("with_backward", [True, False])
def test_many_calls_leave_no_objects(with_backward, keep):
    model = checkpoint_wrapper(block(), keep=keep)

    def objects_after(calls):
        for _ in range(calls):
            train(model) if with_backward else model(batch(model))
        return len(gc.get_objects())

    before = objects_after(3)
    assert objects_after(200) - before < 50


def test_a_failed_forward_holds_nothing(keep):
    watch = Storages()
    model = checkpoint_wrapper(Custom(lambda self, x: watch(self.first(x).exp())[99]), keep=keep)
    for _ in range(3):
        try:  # noqa: SIM105
            model(watch(batch(model) * 2))
        except IndexError:
            pass
    assert (len(watch.references), watch.alive) == (6, 0)


def test_a_graph_outlives_its_module(keep):
    model = checkpoint_wrapper(block(), keep=keep)
    x = batch(model)
    expected = [torch.autograd.grad(model(x).sum(), x)[0] for _ in range(2)]
    y = model(x)
    del model
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected[0])
