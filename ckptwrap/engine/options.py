"""How one checkpointed call runs, whichever way its saved tensors are filled."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Options(NamedTuple):
    tier: str | None = None
    chain: int = 0  # the longest run of calls that this one may end; see `forward.chain`
    copy_inputs: bool = False  # for a caller that changes them in place afterwards
    early_stop: bool = True
    around_forward: Any = None  # context managers
    around_replay: Any = None
    report_bytes: Callable[[int], None] | None = None  # told how much memory the call has let go of
    on_release: Callable[[], None] | None = None  # called at the first replay, or as soon as none will come
