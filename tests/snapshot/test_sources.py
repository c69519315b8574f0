"""Generators and iterators that a module reaches only through something else."""

import functools

import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler

from ckptwrap import checkpoint_wrapper, is_recomputing, verify
from ckptwrap.engine.recorded.keep import KINDS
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


class Finalised(Source):
    def __del__(self):
        pass


def as_a_default():
    generator = torch.Generator().manual_seed(3)
    return lambda *, own=generator: torch.rand(WIDTH, generator=own)


def from_a_loader():
    batches = iter(DataLoader(torch.linspace(1, 2, 9)))
    return lambda: next(batches)


def from_a_sampler():
    sampler = RandomSampler(range(WIDTH), generator=torch.Generator().manual_seed(3))
    return lambda: torch.tensor(list(sampler))


def under_a_name_that_no_code_has():
    source = Source()
    return lambda: torch.rand(WIDTH, generator=next(iter(vars(source).values())))


DRAWS = {
    "unnamed": under_a_name_that_no_code_has,
    "default": as_a_default,
    "loader": from_a_loader,
    "sampler": from_a_sampler,
    "finalised": lambda: Finalised().noise,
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


def test_a_log_file_is_not_taken_for_an_iterator(tmp_path):
    def body(self, x):
        print(is_recomputing(), file=self.log)
        return self.first(x).sin()

    with open(tmp_path / "log", "w") as log:
        train(checkpoint_wrapper(Custom(body, log=log)))
    assert (tmp_path / "log").read_text().split() == ["False", "True"]


@pytest.mark.parametrize("is_partial", [False, True], ids=["method", "partial"])
def test_trial_steps_put_back_a_generator_that_the_step_is_bound_to(is_partial):
    def loss(generator):
        return model(torch.rand(WIDTH, generator=generator)).sum()

    class Trainer(Source):
        def step(self):
            return loss(self.generator)

    model, trainer = checkpoint_wrapper(Custom(lambda self, x: self.first(x).sin())), Trainer()
    assert verify(model, functools.partial(loss, trainer.generator) if is_partial else trainer.step)
    assert torch.equal(trainer.noise(), Source().noise())
