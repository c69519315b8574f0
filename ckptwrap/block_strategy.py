"""The one value that says how a block runs: the solver picks it, a plan stores it, and the engine carries it out."""

from typing import NamedTuple

from ckptwrap._pickling import pickled_as


@pickled_as("tiles")
class Tiles(NamedTuple):
    """Which of a block's submodules run a tile of tokens at a time, and in how many tiles."""

    number: int
    modules: tuple[str, ...]


@pickled_as("block strategy")
class BlockStrategy(NamedTuple):
    """What a block does with the tensors that its backward needs. The default replays its whole forward."""

    wrapped: bool = True  # False keeps every saved tensor, as without this library
    keep: frozenset[str] | None = None  # results to keep. With a set, even an empty one, calls are recorded
    offload: str | None = None  # the tier that inputs and kept results wait on
    chain: int = 0  # the longest chain of calls that this call may end; see `engine.replay.chain`
    copy_inputs: bool = False  # for a caller that changes the inputs in place afterwards
    tiles: Tiles | None = None  # with tiles, `keep` is None


UNWRAPPED, REPLAYED = BlockStrategy(wrapped=False), BlockStrategy()
