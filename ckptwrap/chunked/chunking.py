"""What runs a chunk of tokens at a time in one step, as a planner tries it or a plan stores it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from torch import nn

from ckptwrap.block_strategy import Tiles
from ckptwrap.chunked.head import ChunkedHead
from ckptwrap.chunked.tiles import Tileable
from ckptwrap.modules.blocks import named_parts
from ckptwrap.modules.routing import Behaviour, behaviour_of


@dataclass(frozen=True)
class Chunking:
    """The heads that are chunked, by name, with their chunks' size, and each block's tiles."""

    heads: tuple[str, ...] = ()
    head: ChunkedHead = field(default_factory=ChunkedHead)
    tiles: Mapping[str, Tiles] = field(default_factory=dict)

    @classmethod
    def of_heads(cls, parts: dict[str, nn.Module]) -> "Chunking":
        """The chunking of the heads among these parts, as they are chunked now."""
        found = {name: own for name, part in parts.items() if isinstance(own := behaviour_of(part), ChunkedHead)}
        return cls(tuple(found), next((head.in_force() for head in found.values()), ChunkedHead()))

    def behaviours(self, parts: dict[str, nn.Module]) -> dict[int, Behaviour]:
        """The behaviours that carry this chunking out, by the id of each module."""
        behaviours: dict[int, Behaviour] = {id(parts[name]): self.head for name in self.heads}
        for block, tiles in self.tiles.items():
            own = named_parts(parts[block])
            behaviours |= {id(own[name]): Tileable(name) for name in tiles.modules}
        return behaviours

    def with_modules(self, is_kept: Callable[[str, str], bool]) -> "Chunking":
        """A copy with only the tiled modules that `is_kept` accepts, given their block's name and their own."""
        modules = {block: tuple(n for n in own.modules if is_kept(block, n)) for block, own in self.tiles.items()}
        return replace(self, tiles={b: Tiles(self.tiles[b].number, own) for b, own in modules.items() if own})
