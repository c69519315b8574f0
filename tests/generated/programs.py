"""Random blocks from a seed: views, writes in place, custom Functions, kernels, autocast and randomness."""

import ctypes
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.generated.marks import MARKS, marked

WIDTH = 8


def at_address(tensor):
    """A contiguous fp32 tensor's memory, as a kernel from outside torch has it."""
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))


def unseen(tensor):
    """The same as a C++ extension has it, which asks Python for nothing."""
    with torch._C.DisableTorchFunction():
        return at_address(tensor)


class AddInto(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b, window):
        result, b = a.clone(memory_format=torch.contiguous_format), b.contiguous()
        window(result)[:] += window(b)
        return result

    @staticmethod
    def backward(ctx, grad):
        return grad, grad, None


class DoubleInPlace(torch.autograd.Function):
    """As an all-reduce does, without `mark_dirty`."""

    @staticmethod
    def forward(ctx, a, window):
        window(a)[:] *= 2
        return a.view(-1).view(a.shape)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad, None


class Marked(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a):
        at_address(a)[:] *= 0.5
        ctx.mark_dirty(a)
        return a

    @staticmethod
    def backward(ctx, grad):
        return grad / 2


class Overwriting(torch.autograd.Function):
    """Its backward computes in the tensor that it saved."""

    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        return a.sin()

    @staticmethod
    def backward(ctx, grad):
        (a,) = ctx.saved_tensors
        unseen(a)[:] = np.cos(unseen(a))
        return grad * a


def fresh(a):
    return (a + 0.5).contiguous()


def read_then(write):
    def step(self, a, b):
        hidden = self.first(a).float()
        before = (hidden * 2).sin()
        return write(hidden, b) + before

    return step


def through_view(hidden, b):
    hidden[:, ::2].mul_(3).add_(b[:, 1::2])
    return hidden


def through_window(window):
    def write(hidden, b):
        held = window(hidden.detach())
        between = (hidden + b).cos()
        held[:3] = 0.25
        return hidden.tanh() + between

    return write


def by_index(hidden, b):
    hidden[b > 0] = 0.5
    hidden[0] = b[1]
    return hidden


def under_autocast(self, a, b):
    with torch.autocast("cpu", torch.bfloat16):
        return (self.second(F.gelu(self.first(a))) @ self.first.weight).float()


def without_grad(self, a, b):
    with torch.no_grad():
        gate = self.second(b).sigmoid()
    return a * gate


def attention(dropout):
    def step(self, a, b):
        q, k = (t.reshape(1, -1, 2, WIDTH // 2).transpose(1, 2) for t in (a, b))
        return F.scaled_dot_product_attention(q, k, k, dropout_p=dropout).transpose(1, 2).reshape(a.shape)

    return step


def into_buffer(self, a, b):
    hidden = (a - self.average).sin()
    self.average.lerp_(b.detach().mean(0), 0.25)
    return hidden * (1 + self.average).exp()


def routed(self, a, b):
    rows = (b[:, 0] > 0).nonzero()[:, 0]
    return torch.zeros_like(a).index_add_(0, rows, self.second(a[rows]).to(a.dtype).sin())


STEPS = {
    "linear": lambda self, a, b: self.second(a),
    "adapter": lambda self, a, b: a + self.zero(F.dropout(b, 0.2)).sin(),
    "product": lambda self, a, b: a.sin() * b,
    "square": lambda self, a, b: (a * a).tanh(),
    "scalar": lambda self, a, b: (1 - a / 2) * random.choice([1, 1.0, 0.5, True]),
    "transposed": lambda self, a, b: a.t().contiguous().t(),
    "expanded": lambda self, a, b: a[:1].expand(len(a), -1),
    "split": lambda self, a, b: torch.cat([a.chunk(2, 1)[1], b.sort().values[:, : WIDTH // 2]], 1),
    "detached": lambda self, a, b: a + b.detach().sigmoid(),
    "matmul": lambda self, a, b: (a @ b.t()).softmax(-1) @ a,
    "in_place": lambda self, a, b: (a + 1).add_(b).relu_(),
    "out": lambda self, a, b: a * torch.sin(b.detach(), out=fresh(a.detach())),
    "reshaped_in_place": lambda self, a, b: fresh(a).unsqueeze_(0).sin()[0],
    "through_view": read_then(through_view),
    "by_index": read_then(by_index),
    "through_data": read_then(lambda hidden, b: (hidden.data.mul_(0.5), hidden.sin())[1]),
    "through_numpy": read_then(through_window(lambda tensor: tensor.numpy().reshape(-1))),
    "through_address": read_then(through_window(at_address)),
    "through_storage": read_then(lambda hidden, b: (hidden.untyped_storage().fill_(0), hidden.cos())[1]),
    "kernel": lambda self, a, b: AddInto.apply(a, self.zero(b), at_address).sin(),
    "extension": lambda self, a, b: AddInto.apply(a, self.zero(b), unseen).sin(),
    "kernel_in_place": read_then(lambda hidden, b: DoubleInPlace.apply(hidden, at_address).sin()),
    "extension_in_place": lambda self, a, b: DoubleInPlace.apply(fresh(a), unseen).sin(),
    "marked": read_then(lambda hidden, b: Marked.apply(hidden).sin()),
    "overwriting": read_then(lambda hidden, b: Overwriting.apply(hidden)),
    "dropout": lambda self, a, b: F.dropout(a, 0.3),
    "dropout_in_place": lambda self, a, b: F.dropout(self.first(a), 0.3, inplace=True),
    "noise": lambda self, a, b: a * torch.empty_like(b).normal_() + torch.rand(WIDTH),
    "own_generator": lambda self, a, b: a * torch.rand(WIDTH, generator=self.generator),
    "rrelu": lambda self, a, b: F.rrelu(a, training=True),
    "batch_norm": lambda self, a, b: self.norm(a),
    "layer_norm": lambda self, a, b: F.layer_norm(a, [WIDTH]),
    "attention": attention(0.0),
    "attention_dropout": attention(0.2),
    "autocast": under_autocast,
    "no_grad": without_grad,
    "buffer": into_buffer,
    "routed": routed,
    "top": lambda self, a, b: a * b.topk(2).values.sum(-1, keepdim=True).tanh(),
    "spectrum": lambda self, a, b: a / (1 + torch.linalg.svdvals(b.detach())[0]),
}


class Block(nn.Module):
    """Runs `program`: steps, each with the distance back to its two operands."""

    def __init__(self, program, mark=MARKS[0]):
        super().__init__()
        self.program, self.mark, self.generator = program, mark, torch.Generator().manual_seed(len(program))
        self.first, self.second, self.zero = (nn.Linear(WIDTH, WIDTH, bias=bias) for bias in (True, True, False))
        self.norm = nn.BatchNorm1d(WIDTH)
        self.register_buffer("average", torch.zeros(WIDTH))
        nn.init.zeros_(self.zero.weight)

    def extra_repr(self):
        return repr(self.program)

    def forward(self, x):
        values = [x, self.first(x).sin().float()]
        for name, a, b in self.program:
            values.append(STEPS[name](self, values[-1 - a % len(values)], values[-1 - b % len(values)]).float())
        return marked(values[-1] + values[len(values) // 2] + values[1], self.mark)


def program_from(chooser):
    return tuple(
        (chooser.choice(list(STEPS)), chooser.randrange(3), chooser.randrange(9))
        for _ in range(chooser.randrange(1, 8))
    )
