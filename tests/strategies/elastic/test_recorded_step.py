import pytest
import torch
from torch import nn

from ckptwrap.strategies.elastic.recorded_step import RecordedStep


def test_new_gradients_come_off_the_meter():
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(8)))
    step = RecordedStep(torch.device("cpu"), 0)
    with step.forward(model, list(model), [], 1):
        loss = model(torch.ones(1, 128)).sum()
    loss.backward()
    step.close()
    assert step.ran_backward
    assert step.finish()[0] == pytest.approx(model[0].weight.nbytes, rel=0.1)
