"""Chooses which of a replayed call's saved tensors to check by value."""

from ckptwrap.engine.check import sampling
from ckptwrap.engine.check.fingerprint import Fingerprint
from ckptwrap.snapshot import memory
from ckptwrap.snapshot.history import History

_LEAST_SAMPLES = 0.25  # on average, beside the last tensor


def fingerprint_of(name: str, saved: list, metadata: list, history: History, is_first_call: bool) -> Fingerprint | None:
    """Samples some of a call's saved tensors, or returns None if none can be checked.

    `saved` has None where a tensor is not needed, and `metadata` has each one's dtype, shape and device.
    What goes wrong anywhere mostly shows in the last tensor too, so the last tensor is always sampled.
    """
    known, count = history.written_in_full.get(len(saved), ()), int(min(len(saved), history.blank_from))

    def first_eligible(positions: range) -> int | None:
        """The first of these positions whose tensor is surely written in full, as one with a gradient is."""
        for index in positions:
            tensor = saved[index]
            is_written = tensor is not None and (tensor.requires_grad or index in known)
            if is_written and sampling.can_sample(tensor) and not memory.is_weight(tensor):
                return index
        return None

    if (last := first_eligible(range(count - 1, -1, -1))) is None or not sampling.is_possible(saved[last]):
        return None
    first, distance = (0, 1) if is_first_call else sampling.spacing(history.checked.get(False), _LEAST_SAMPLES)
    starts = range(first, last, distance)
    chosen = (first_eligible(range(start, min(start + distance, last))) for start in starts)
    positions = (
        [*(i for i in chosen if i is not None and metadata[i][2] == metadata[last][2]), last] if starts else [last]
    )
    tensors = [*map(saved.__getitem__, positions)]
    history.checked[False] = last, last * sum([tensor.nbytes for tensor in tensors]) // len(tensors)
    return Fingerprint(name, positions, tensors, history, metadata)
