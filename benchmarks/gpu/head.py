"""Llama 3.2 1B's output head and its loss, on 16,384 tokens, with next to no model before them."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.gpu.workloads import LLAMA_1B, Original, Size

_TOKENS, _NARROW = 16384, 8


class Head(nn.Module):
    """`loss` is "cross_entropy", "log_softmax" for the same sum written out, or "liger" for Liger's fused one."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(_NARROW, _NARROW), nn.Linear(_NARROW, width))
        self.head = nn.Linear(width, classes, bias=False)

    def forward(self, features: Tensor, labels: Tensor, loss: str = "cross_entropy") -> SimpleNamespace:
        hidden = self.blocks(features)
        if loss == "liger":
            from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

            return SimpleNamespace(loss=LigerFusedLinearCrossEntropyLoss()(self.head.weight, hidden, labels))
        logits = self.head(hidden).float()
        if loss == "log_softmax":
            return SimpleNamespace(loss=-logits.log_softmax(-1).gather(1, labels[:, None]).mean())
        return SimpleNamespace(loss=F.cross_entropy(logits, labels))


def build(size: Size) -> Original:
    tokens, classes = _TOKENS // size.batch, LLAMA_1B.vocabulary // size.vocabulary
    inputs = {"features": torch.randn(tokens, _NARROW).bfloat16(), "labels": torch.randint(classes, (tokens,))}
    return Original(Head(LLAMA_1B.width // size.width, classes).bfloat16(), inputs, block_class="")
