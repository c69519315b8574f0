"""Chooses which of a replayed call's saved tensors to check by value."""

from ckptwrap.engine.check import sampling
from ckptwrap.engine.check.fingerprint import Fingerprint
from ckptwrap.snapshot import memory
from ckptwrap.snapshot.history import History

_LEAST_SAMPLES = 0.25  # on average, beside the last tensor


def fingerprints_of(name: str, saved: list, metadata: list, history: History, is_first_call: bool) -> list[Fingerprint]:
    """One for each dtype. `saved` has None where a tensor is not needed, and `metadata` each dtype, shape and device.

    What goes wrong anywhere mostly shows in the last tensor too, so that is always among them.
    """
    known, count = history.written_in_full.get(len(saved), ()), len(saved)

    def first_eligible(positions: range) -> int | None:
        """Only tensors that are written in full can be compared: those with a gradient, and those known to be."""
        for index in positions:
            tensor = saved[index]
            is_written = tensor is not None and (tensor.requires_grad or index in known)
            if is_written and sampling.can_sample(tensor) and not memory.is_weight(tensor):
                return index
        return None

    if (last := first_eligible(range(count - 1, -1, -1))) is None or not sampling.is_possible(saved[last]):
        return []
    first, distance = (0, 1) if is_first_call else sampling.spacing(history, _LEAST_SAMPLES)
    groups, nbytes = {metadata[last][::2]: [last]}, [saved[last].nbytes]
    for start in range(first, last, distance):
        if (index := first_eligible(range(start, min(start + distance, last)))) is not None:
            groups.setdefault(metadata[index][::2], []).insert(-1, index)
            nbytes.append(saved[index].nbytes)
    history.checked = last, last * sum(nbytes) // len(nbytes)
    return [Fingerprint(name, own, [*map(saved.__getitem__, own)], metadata) for own in groups.values()]
