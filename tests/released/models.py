"""The models behind the stored samples. Pickles name these classes, so they must stay as they are."""

import torch
import torch.nn.functional as F
from torch import nn

import ckptwrap

WIDTH = 32


class Attention(nn.Module):
    """A transformer block whose attention is "fused", has "dropout", or is written out ("eager")."""

    def __init__(self, kind="fused"):
        super().__init__()
        self.kind, self.norm = kind, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.kind == "eager":
            mixed = (q @ k.mT / 4).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1 * (self.kind == "dropout"))
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(
            *(nn.Conv1d(128, 128, 3, padding=1), nn.BatchNorm1d(128), nn.ReLU(inplace=True)),
            *(nn.Conv1d(128, 128, 1), nn.GroupNorm(4, 128)),
        )

    def forward(self, x):
        hidden = super().forward(x)
        hidden += x
        return F.relu(hidden)


class Dense(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, 4), nn.Tanh(), nn.Linear(4, WIDTH))

    def forward(self, x):
        return (x + super().forward(x * 2)).sin()


class WideMlp(nn.Module):
    """A block whose MLP holds most of its memory, so that tiles lower the floor."""

    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 16 * WIDTH), nn.GELU(), nn.Linear(16 * WIDTH, WIDTH))

    def forward(self, x):
        return x + self.mlp(x - x.mean(1, keepdim=True))


class Stack(nn.Module):
    def __init__(self, block, depth=4, classes=8, in_place=False):
        super().__init__()
        self.blocks, self.head = nn.ModuleList(block() for _ in range(depth)), nn.Linear(WIDTH, classes)
        self.in_place = in_place

    def forward(self, x):
        x = x * 1
        for block in self.blocks:
            x = x.add_(block(x)) if self.in_place else block(x)
        return F.cross_entropy(self.head(x).flatten(0, 1), torch.arange(x.shape[:2].numel()) % 8)


class Elastic(ckptwrap.ElasticModuleMixin, Stack):
    pass


MODELS = {
    "fused": lambda: Stack(Attention),
    "dropout": lambda: Stack(lambda: Attention("dropout")),
    "eager": lambda: Stack(lambda: Attention("eager")),
    "autocast": lambda: Stack(Attention),
    "encoder": lambda: Stack(lambda: nn.TransformerEncoderLayer(WIDTH, 2, 64, batch_first=True)),
    "convolution": lambda: Stack(Residual),
    "deep": lambda: Stack(Dense, depth=24),
    "in_place": lambda: Stack(Dense, in_place=True),
    "wide_head": lambda: Stack(Dense, classes=8192),
    "widest_head": lambda: Stack(Dense, classes=2**17),
    "wide_mlp": lambda: Stack(WideMlp, depth=2),
}


def batch():
    return torch.randn(4, 128, WIDTH, generator=torch.Generator().manual_seed(1))


def build(name):
    """A model and its step."""
    torch.manual_seed(0)
    model, x = MODELS[name](), batch()
    return model, torch.autocast("cpu", enabled=name == "autocast")(lambda: model(x))
