import pytest
import torch
from torch import nn

from ckptwrap.measure.live import LiveStep


@pytest.mark.parametrize("is_surrounded", [True, False])
def test_new_gradients_come_off_the_meter(is_surrounded):
    model, ends = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8))), []
    step = LiveStep(torch.device("cpu"), on_end=None if is_surrounded else lambda: ends.append(1))
    step.watch_gradients(model.parameters())
    loss = model(torch.ones(1, 128)).sum()
    step.watch_backward([loss])
    loss.backward()
    step.close()
    assert step.ran_backward and len(ends) == (not is_surrounded)
    assert step.meter.finish() == pytest.approx(model[0].weight.nbytes, rel=0.1)
