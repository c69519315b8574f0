import pytest
import torch

from benchmarks import yardstick
from ckptwrap import CheckpointError
from ckptwrap.chunked.lazy.held import Held


def test_a_packed_weights_checksum_is_small_and_sees_one_changed_byte():
    weight = torch.zeros(2**20, 1, dtype=torch.uint8)
    held = Held(weight, "the results")
    assert yardstick.peak_of(held.seal) < weight.nbytes / 16
    held.get()
    weight.data[12345] = 1
    with pytest.raises(CheckpointError, match="changed in place"):
        held.get()
