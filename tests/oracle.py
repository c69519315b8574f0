"""The unwrapped model as the oracle for a checkpointed one."""

import collections.abc
import copy
import dataclasses
import queue
import random
import weakref
from collections.abc import Mapping
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from ckptwrap import checkpoint_wrapper
from ckptwrap.engine.recorded.keep import KINDS
from ckptwrap.engine.recorded.region import RecordedRegion
from ckptwrap.engine.recorded.values import Recomputation
from ckptwrap.snapshot.call import Snapshot

WIDTH = 6
STEPS = 3
every_keep = pytest.mark.parametrize("keep", [None, (), KINDS], ids=["replay", "keep_nothing", "keep_kinds"])


class Custom(nn.Module):
    """Two linear layers and whatever else a test gives it, with `body(self, ...)` as its forward."""

    def __init__(self, body, buffers=None, **attributes):
        super().__init__()
        self.first, self.second, self.body = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH), body
        for name, value in (buffers or {}).items():
            self.register_buffer(name, value)
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def block(*middle):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *middle, nn.GELU(), nn.Linear(WIDTH, WIDTH))


def batch(model, *shape, grad=True):
    """Random input with the device and dtype of the model's weights."""
    weight = next(model.parameters())
    return torch.randn(shape or (5, WIDTH)).to(weight.device, weight.dtype).requires_grad_(grad)


def backward(*outputs, **options):
    sum(output.float().cos().sum() for output in outputs).backward(**options)


def train(model, *shape):
    x = batch(model, *shape)
    backward(y := model(x))
    return y, x.grad


def frozen(value):
    """A copy of a result as plain data, which compares equal only if types and bits are."""
    if isinstance(value, torch.Tensor):
        data = value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        return value.dtype, value.shape, value.layout, value.requires_grad, data
    if dataclasses.is_dataclass(value) and not isinstance(value, Mapping):
        return type(value).__name__, frozen(vars(value))
    if isinstance(value, Mapping):
        return type(value).__name__, [(key, frozen(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value).__name__, [frozen(item) for item in value]
    return value


def seed(number):
    for set_seed in (torch.manual_seed, random.seed, np.random.seed):
        set_seed(number)


def descend(model):
    """One step of gradient descent, so that what starts at zero does not stay there. Gradients go on accumulating."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.grad is not None:
                weight.sub_(weight.grad.to_dense().nan_to_num().clamp(-1, 1), alpha=0.05)


def history(model, run):
    seed(7)
    seen = {}
    for step in range(STEPS):
        seen[step, "result"] = frozen(run(model))
        seen.update({(step, name): frozen((p, p.grad)) for name, p in model.named_parameters()})
        seen.update({(step, name): frozen(buffer) for name, buffer in model.named_buffers()})
        on_gpu = torch.rand(1, device="cuda").item() if torch.cuda.is_initialized() else None
        seen[step, "draws"] = torch.rand(1).item(), on_gpu, random.random(), np.random.rand()
        descend(model)
    return seen


@contextmanager
def counted(owner, name):
    """Yields a list that grows by one with each call of the method."""
    calls, method = [], getattr(owner, name)

    def counting(*args, **kwargs):
        calls.append(None)
        return method(*args, **kwargs)

    with mock.patch.object(owner, name, counting):
        yield calls


def agree(model, run=train, *, at=("",), keep=None, device="cpu", replays=True, wrap=None, **options):
    """`run(model)` has the same effects wrapped and unwrapped, over three optimizer steps."""
    plain = copy.deepcopy(model.to(device))
    expected = history(plain, run)
    for path in at:
        (wrap or checkpoint_wrapper)(model.get_submodule(path), keep=keep, **options)
    with (
        counted(Snapshot, "rewind") as replayed,
        counted(RecordedRegion, "open_first") as opened,
        counted(Recomputation, "_run_all") as ran,
    ):
        found = history(model, run)
    assert [what for what in expected if found[what] != expected[what]] == []
    assert not replays or replayed or (opened if keep else ran), "nothing was replayed"


class Log(collections.abc.MutableSequence):
    """A list that no replay or trial step rewinds, since it lies inside an object of the standard library."""

    def __init__(self, items=()):
        self._holder = queue.LifoQueue()
        self.extend(items)

    def __getitem__(self, index):
        return self._holder.queue[index]

    def __setitem__(self, index, value):
        self._holder.queue[index] = value

    def __delitem__(self, index):
        del self._holder.queue[index]

    def __len__(self):
        return len(self._holder.queue)

    def __eq__(self, other):
        return self._holder.queue == other

    def insert(self, index, value):
        self._holder.queue.insert(index, value)


class Storages:
    """Call it on tensors; `alive` counts those whose memory is still allocated."""

    def __init__(self):
        self.references = []

    def __call__(self, tensor):
        self.references.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    @property
    def alive(self):
        return sum(reference() is not None for reference in self.references)
