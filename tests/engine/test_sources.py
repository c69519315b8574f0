"""Generators and iterators that a module reaches only through something else."""

import functools

import pytest
import torch

from ckptwrap import checkpoint_wrapper
from ckptwrap.engine.calls.keep import KINDS
from tests.oracle import WIDTH, Custom, history, seed, train


class Source:
    def __init__(self):
        self.generator, self.gains = torch.Generator().manual_seed(3), iter(range(1, 99))

    def noise(self):
        return torch.randn(WIDTH, generator=self.generator)

    def gain(self):
        return next(self.gains) / 4


def in_a_closure():
    generator = torch.Generator().manual_seed(3)
    return lambda: torch.rand(WIDTH, generator=generator)


DRAWS = {
    "closure": in_a_closure,
    "partial": lambda: functools.partial(torch.randn, WIDTH, generator=torch.Generator().manual_seed(3)),
    "method": lambda: Source().noise,
    "iterator": lambda: Source().gain,
    "next": lambda: iter([0.3, 0.5, 0.7, 0.9]).__next__,
    "sobol": lambda: torch.quasirandom.SobolEngine(WIDTH, scramble=True, seed=3).draw,
}


@pytest.mark.parametrize("keep", [None, (), KINDS])
@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_each_step_draws_once(draw, keep):
    def build():
        seed(0)
        return Custom(lambda self, x: (self.first(x) * self.draw()).sin(), draw=draw())

    assert history(checkpoint_wrapper(build(), keep=keep), train) == history(build(), train)
