import pytest
import torch


@pytest.fixture
def device(device):
    """Several GPU kernels add up gradients in no fixed order, so that not even the oracle would repeat its bits."""
    torch.use_deterministic_algorithms(device.type == "cuda", warn_only=True)
    yield device
    torch.use_deterministic_algorithms(False)
