"""Chooses the size of a head's chunks and the number of a block's tiles, for plans with `exact=False`."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from ckptwrap.block_strategy import Tiles
from ckptwrap.chunked import ChunkedHead, find_tileable
from ckptwrap.planning.model.analysis import Peaks

TILE_COUNTS = (4, 16, 64)
MANY_TILES = 16  # the count that is used where several cannot be tried
_CHUNK_TOKENS = (2048, 1024, 512, 256, 128, 64, 32, 16)
_CHUNK_SHARE = 16  # the first chunk takes about a sixteenth of the budget
# A chunk or a tile under this share of the peak is not made smaller, since that costs much time and saves little.
_NEGLIGIBLE = 0.1


def chunk_bytes_for(budget_bytes: int) -> int:
    """Return a chunk size that suits the budget. It is a power of two, so that nearby budgets round alike."""
    return 1 << max((budget_bytes // _CHUNK_SHARE).bit_length() - 1, 0)


def possible_tiles(blocks: Mapping[str, nn.Module], count: int) -> dict[str, Tiles]:
    found = {name: tuple(find_tileable(block)) for name, block in blocks.items()}
    return {name: Tiles(count, modules) for name, modules in found.items() if modules}


class RankFloor(NamedTuple):
    """One rank's lowest peak so far, the chunks and tiles that gave it, and the peak that the rank must stay under."""

    peaks: Peaks
    target_bytes: int
    chunk_tokens: int
    chunk_bytes: int
    untiled_bytes: int  # what the largest tiled module would take whole

    def smaller_chunk_tokens(self) -> int | None:
        """Return the largest chunk that is likely to reach the target, or None if smaller chunks would not help."""
        peak, wanted = self.peaks.between_bytes, max(self.target_bytes, self.peaks.outside_bytes)
        chosen, nbytes = None, self.chunk_bytes
        for tokens in (size for size in _CHUNK_TOKENS if size < self.chunk_tokens):
            if (level := peak - self.chunk_bytes + nbytes) <= wanted or nbytes < _NEGLIGIBLE * level:
                break
            chosen, nbytes = tokens, self.chunk_bytes * tokens // self.chunk_tokens
        # The first chunk grows with the budget. Undoing that as a last resort gives every budget the same floor.
        is_last_resort = chosen is None and self.target_bytes <= 0 and self.peaks.inside_bytes < max(self.peaks)
        return ChunkedHead.least_tokens if is_last_resort and self.chunk_tokens > ChunkedHead.least_tokens else chosen

    def more_tiles(self, count: int) -> int | None:
        """Return the next tile count after `count`, or None if more tiles would not lower the peak."""
        inside, *others = self.peaks
        if inside <= max(self.target_bytes, *others) or (
            count > 1 and self.untiled_bytes < _NEGLIGIBLE * count * inside
        ):
            return None
        return next((more for more in TILE_COUNTS if more > count), None)


def first_head(budget_bytes: int) -> ChunkedHead:
    """Return the chunk size that `fit` tries first."""
    return ChunkedHead(chunk_bytes_for(budget_bytes))
