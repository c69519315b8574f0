"""With `exact=False`: how large a head's chunks are and how many tiles a block has, and what to lower next."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import nn

from ckptwrap.block_strategy import Tiles
from ckptwrap.chunked import ChunkedHead, find_tileable
from ckptwrap.planning.model.analysis import Peaks

TILE_COUNTS = (4, 16, 64)
MANY_TILES = 16  # for where there is no time to try several
_CHUNK_TOKENS = (2048, 1024, 512, 256, 128, 64, 32, 16)
_CHUNK_SHARE = 16  # of the budget
# A chunk or a tile that is this small a share of the peak is not made smaller, for that costs more time than it saves.
_NEGLIGIBLE = 0.1


def chunk_bytes_for(budget_bytes: int) -> int:
    """A power of two, so that nearby budgets give the same sums."""
    return 1 << max((budget_bytes // _CHUNK_SHARE).bit_length() - 1, 0)


def possible_tiles(blocks: Mapping[str, nn.Module], count: int) -> dict[str, Tiles]:
    found = {name: tuple(find_tileable(block)) for name, block in blocks.items()}
    return {name: Tiles(count, modules) for name, modules in found.items() if modules}


class RankFloor(NamedTuple):
    """What sets one rank's floor, and the peak that it is to stay under."""

    peaks: Peaks
    target_bytes: int
    chunk_tokens: int
    chunk_bytes: int
    untiled_bytes: int  # what the largest tiled module would take whole

    def smaller_chunk_tokens(self) -> int | None:
        """The largest size that is likely to be small enough, if the head's chunks are in the way."""
        peak, wanted = self.peaks.between_bytes, max(self.target_bytes, self.peaks.outside_bytes)
        chosen, nbytes = None, self.chunk_bytes
        for tokens in (size for size in _CHUNK_TOKENS if size < self.chunk_tokens):
            if (level := peak - self.chunk_bytes + nbytes) <= wanted or nbytes < _NEGLIGIBLE * level:
                break
            chosen, nbytes = tokens, self.chunk_bytes * tokens // self.chunk_tokens
        # The first chunk grows with the budget. Giving that up as a last resort keeps the floor the same for any budget.
        is_last_resort = chosen is None and self.target_bytes <= 0 and self.peaks.inside_bytes < max(self.peaks)
        return ChunkedHead.least_tokens if is_last_resort and self.chunk_tokens > ChunkedHead.least_tokens else chosen

    def more_tiles(self, count: int) -> int | None:
        """The next count after this one, if the blocks are in the way."""
        inside, *others = self.peaks
        if inside <= max(self.target_bytes, *others) or (
            count > 1 and self.untiled_bytes < _NEGLIGIBLE * count * inside
        ):
            return None
        return next((more for more in TILE_COUNTS if more > count), None)


def first_head(budget_bytes: int) -> ChunkedHead:
    """Return the chunk size that `fit` tries first."""
    return ChunkedHead(chunk_bytes_for(budget_bytes))
