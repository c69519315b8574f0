"""A replay draws its forward's random numbers, under its forward's settings."""

import contextvars
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ckptwrap.snapshot.settings import Settings
from tests.oracle import WIDTH, Custom, agree, backward, batch, block, counted, every_keep, train

pytestmark = every_keep


def forked(self, x):
    with torch.random.fork_rng(devices=[]):
        return x * torch.rand(WIDTH).to(x.device)


NOISE = {
    "dropout": lambda self, x: F.dropout(x) * torch.rand_like(x),
    "rrelu": lambda self, x: F.rrelu(x, training=True),
    "forked": forked,
    "python": lambda self, x: x * random.gauss(0, 1),
    "numpy": lambda self, x: x * float(np.random.randn()),
    "own_torch": lambda self, x: x * torch.rand(WIDTH, generator=self.own[0]).to(x.device),
    "own_python": lambda self, x: x * self.own[1].random(),
    "own_numpy": lambda self, x: x * float(self.own[2].random()),
}


@pytest.mark.parametrize("noise", NOISE)
def test_random_draws(noise, keep, device):
    own = torch.Generator().manual_seed(3), random.Random(3), np.random.default_rng(3)
    model = Custom(lambda self, x: NOISE[noise](self, self.first(x).sin()), own=own)
    agree(model, lambda m: backward(m(m(batch(m)))), keep=keep, device=device)


@pytest.mark.parametrize("around", ["forward", "backward"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(around, dtype, keep, device):
    def run(model):
        with torch.autocast(device.type, dtype, enabled=around == "forward"):
            y = model(model(batch(model)))
        with torch.autocast(device.type, dtype, enabled=around == "backward"):
            backward(y)
        return y

    agree(block(nn.BatchNorm1d(WIDTH)), run, keep=keep, device=device)


GAIN = contextvars.ContextVar("gain", default=1.0)


@contextmanager
def switched(switch, undo):
    token = switch()
    try:
        yield
    finally:
        undo(token)


SETTINGS = {
    "dtype": lambda: switched(
        lambda: torch.set_default_dtype(torch.float64), lambda _: torch.set_default_dtype(torch.float32)
    ),
    "context_variable": lambda: switched(lambda: GAIN.set(0.5), GAIN.reset),
    "attention_kernel": lambda: sdpa_kernel(SDPBackend.MATH),
    "global_hook": lambda: nn.modules.module.register_module_forward_hook(lambda *call: call[2] * 2),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_settings_in_force_for_forward_only(setting, keep, device):
    def body(self, x):
        hidden = self.first(x) * torch.linspace(0, 1, WIDTH).exp().to(x) * GAIN.get()
        return F.scaled_dot_product_attention(hidden, x, x)

    def run(model):
        x = batch(model, 1, 2, 4, WIDTH)
        with SETTINGS[setting]():
            y = model(x)
        backward(y)
        return x.grad, torch.get_default_dtype(), GAIN.get()

    agree(Custom(body), run, keep=keep, device=device)


def test_gelu_is_recomputed_by_the_kernel_that_forward_used(keep):
    def run(model):
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            y = model(batch(model, 64, WIDTH))
        backward(y)

    agree(block(), run, keep=keep)


def test_default_device_of_forward(keep, device):
    def run(model):
        with torch.device("meta"):
            y = model(torch.ones(WIDTH, device=device))
        backward(y)

    model = Custom(lambda self, x: (self.first(x) * (2 + torch.ones(1).is_meta)).sin())
    agree(model, run, keep=keep, device=device)


def test_routing_by_the_data(keep, device):
    def body(self, x):
        chosen, result = x[:, 0] > 0, torch.zeros_like(x)
        result[chosen] = self.first(x[chosen]).sin()
        return result.index_add_(0, x[:, 1].topk(2).indices, self.second(x[:2]).sin())

    agree(Custom(body), lambda model: (train(model, 9, WIDTH), train(model)), keep=keep, device=device)


@pytest.mark.cuda
def test_a_gpus_replay_leaves_the_count_of_cpu_threads_alone(keep):
    """A loader that pins memory gives autograd's thread another count, and setting it is slow."""

    def run(model):
        y, count = model(batch(model)), torch.get_num_threads()
        torch.set_num_threads(count + 1)
        with counted(Settings, "write") as writes:
            backward(y)
        torch.set_num_threads(count)
        assert len(writes) <= (keep is None)  # the one that ends every replay of a forward

    agree(block(), run, keep=keep, device="cuda")
