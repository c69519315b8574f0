"""What users do today: torch's own checkpointing, applied to whole blocks.

Each function patches `blocks` in place.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

aten = torch.ops.aten
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default}
_ATTENTION = {
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
}


def _patch(block: nn.Module, **options: object) -> None:
    forward = block.forward

    def checkpointed(*args: object, **kwargs: object) -> object:
        return checkpoint(functools.partial(forward, **kwargs), *args, use_reentrant=False, **options)

    block.forward = checkpointed


def whole_blocks(blocks: Sequence[nn.Module], share: float = 1.0) -> None:
    """Replay the first `share` of the blocks in full."""
    for block in blocks[: round(share * len(blocks))]:
        _patch(block)


def selective(blocks: Sequence[nn.Module], every: int = 1) -> None:
    """Keep attention and every `every`-th matrix product or convolution; replay the rest."""

    def contexts() -> tuple[object, object]:
        seen = {False: itertools.count(), True: itertools.count()}

        def policy(context, op, *args, **kwargs):
            kept = op in _ATTENTION or (op in _PRODUCTS and next(seen[context.is_recompute]) % every == 0)
            return CheckpointPolicy.MUST_SAVE if kept else CheckpointPolicy.PREFER_RECOMPUTE

        return create_selective_checkpoint_contexts(policy)

    for block in blocks:
        _patch(block, context_fn=contexts)


HALF, THREE_QUARTERS = "half of the blocks", "three quarters"
PEERS: dict[str, Callable[[Sequence[nn.Module]], None]] = {
    "unwrapped": lambda blocks: None,
    HALF: functools.partial(whole_blocks, share=0.5),
    THREE_QUARTERS: functools.partial(whole_blocks, share=0.75),
    "all blocks": whole_blocks,
    "selective": selective,
    "selective, every other": functools.partial(selective, every=2),
}
