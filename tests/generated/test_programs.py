"""Random blocks under random options against the unwrapped model. `PROGRAMS=20000 pytest tests/generated` runs long."""

import os
import random

import pytest
import torch
from torch import nn

import ckptwrap
from ckptwrap import wrapper
from ckptwrap.block_strategy import BlockStrategy
from ckptwrap.engine.recorded.keep import KINDS
from tests.engine.test_dropping import Dropping
from tests.generated.programs import WIDTH, Block, program_from
from tests.oracle import agree, backward, batch

PER_TEST = 20
SEEDS = range(0, int(os.environ.get("PROGRAMS", "200")), PER_TEST)
NAMES = [
    *KINDS,
    "first",
    "zero",
    "norm",
    ":sin#0",
    ":add#0",
    ":add_#0",
    ":mul*",
    ":bernoulli_#0",
    ":clone#0",
    "*:_to_copy",
]

pytestmark = pytest.mark.filterwarnings("ignore:`keep` has no effect")


def runner(chooser, program_names):
    input_grad, rows = chooser.random() < 0.7, chooser.choice([[5], [5], [8, 3]])
    # A backward that overwrites what it saved cannot run twice.
    backwards = 1 if "overwriting" in program_names else chooser.choice([1, 1, 2])

    def run(model):
        inputs = [batch(model, count, WIDTH, grad=input_grad) for count in rows]
        outputs = [model(x) for x in inputs]
        for left in reversed(range(backwards)):
            backward(*outputs, retain_graph=left > 0)
        return outputs, [x.grad for x in inputs]

    return run


def wrapping(chooser):
    def any_keep():
        return chooser.choice([None, (), KINDS, chooser.sample(NAMES, 3), chooser.sample(NAMES, 5)])

    def each_block(model, keep):
        for block in model:
            ckptwrap.checkpoint_wrapper(block, keep=any_keep())

    def nested(model, keep):
        each_block(model, keep)
        ckptwrap.checkpoint_wrapper(model, keep=chooser.choice([None, ()]))

    def chained(model, keep):
        for block in model:
            wrapper.wrap(block, wrapper.Wrapper(BlockStrategy(chain=3)))

    def dropping(model, keep):
        for block in model:
            wrapper.wrap(block, Dropping(frozenset(chooser.choice([KINDS, ["matmul", *chooser.sample(NAMES, 3)]]))))

    def fitted(model, keep):
        x = batch(model, 64, WIDTH)
        options = {"blocks": list(model), "minimize": "flops", "progress": False}
        try:
            ckptwrap.fit(model, lambda: model(x).sum(), chooser.uniform(0.4, 0.9), **options)
        except ckptwrap.BudgetError as error:
            ckptwrap.fit(model, lambda: model(x).sum(), error.floor_bytes, **options)

    def autofitted(model, keep):
        ckptwrap.autofit(model, 0.7, blocks=list(model))

    return chooser.choice([each_block] * 12 + [nested] * 3 + [chained] * 2 + [dropping] * 4 + [fitted, autofitted])


def check(seed):
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*(Block(program_from(chooser)) for _ in range(chooser.randrange(1, 4))))
    run = runner(chooser, {step[0] for block in model for step in block.program})
    wrap = wrapping(chooser)
    try:
        agree(model, run, wrap=wrap, replays=False)
    except Exception as error:
        raise AssertionError(f"seed {seed}, {wrap.__name__}: {[block.program for block in model]}") from error


@pytest.mark.filterwarnings("ignore:step .* peaked at")
@pytest.mark.parametrize("first", SEEDS)
def test_generated_programs(first):
    for seed in range(first, first + PER_TEST):
        check(seed)
