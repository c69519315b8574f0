"""Small models with a step each, and the unwrapped model as the oracle."""

import copy

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import ckptwrap
from benchmarks import yardstick

peak = yardstick.peak_bytes


class Block(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * width, width))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unsqueeze(1).chunk(3, -1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).squeeze(1))
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, depth=6, width=32, block=Block, classes=16):
        super().__init__()
        self.embed, self.head = nn.Embedding(classes, width), nn.Linear(width, classes)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))

    def forward(self, tokens, labels=None):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def step_for(model, length=128, batch=2):
    tokens = torch.randint(16, (batch, length), generator=torch.Generator().manual_seed(length))
    tokens = tokens.to(next(model.parameters()).device)
    return lambda: model(tokens, tokens)


def fit(model, step, *args, **options):
    return ckptwrap.fit(model, step, *args, progress=False, **options)


def floor_of(model, step, **options):
    try:
        fit(model, step, 1024, **options)
    except ckptwrap.BudgetError as error:
        return error.floor_bytes
    raise AssertionError("nothing fits in a kilobyte")


def outcome(model, step):
    model.zero_grad()
    torch.manual_seed(1)
    loss = step()
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return loss.detach(), gradients, dict(model.named_buffers()), torch.rand(1)


def assert_exact(model, make_step=step_for):
    plain = ckptwrap.remove_checkpointing(copy.deepcopy(model))
    assert_close(outcome(model, make_step(model)), outcome(plain, make_step(plain)), rtol=0, atol=0)


def wrapped_names(model):
    return [name for name, module in model.named_modules() if ckptwrap.modules.routing.behaviour_of(module) is not None]
