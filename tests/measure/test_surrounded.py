import pytest
import torch
from torch import nn

from ckptwrap.measure.live.surrounded import SurroundedStep


def test_new_gradients_come_off_the_meter():
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8)))
    step = SurroundedStep(torch.device("cpu"))
    step.watch_gradients(model.parameters())
    model(torch.ones(1, 128)).sum().backward()
    step.close()
    assert step.ran_backward
    assert step.meter.finish() == pytest.approx(model[0].weight.nbytes, rel=0.1)
