"""Random blocks under random options against the unwrapped model. `PROGRAMS=20000 pytest tests/generated` runs long."""

import collections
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
from tests.generated.marks import MARKS, marks_in_backward
from tests.generated.programs import WIDTH, Block, program_from
from tests.oracle import agree, batch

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


def runner(chooser, program_names, replayed):
    input_grad, rows = chooser.random() < 0.7, chooser.choice([[5], [5], [8, 3]])
    # A backward that overwrites what it saved cannot run twice.
    backwards = 1 if "overwriting" in program_names else chooser.choice([1, 1, 2])

    def run(model):
        inputs = [batch(model, count, WIDTH, grad=input_grad) for count in rows]
        outputs = [model(x) for x in inputs]
        for left in reversed(range(backwards)):
            replayed[model].append(marks_in_backward(*outputs, retain_graph=left > 0))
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


def check_replays(model, way, replayed):
    """`replayed` has the marks that ran in each backward, for `model` and for its unwrapped copy."""
    ours, (plain,) = replayed.pop(model), replayed.values()
    assert not any(plain)
    if way == "autofitted":  # it chooses anew for each step, and its first step replays every block to trace it
        assert ours[0] and (all(ours) or len(model) == 1), "a step replayed nothing"
        return
    expected = {block.mark for block in model}
    if way == "fitted":
        wrapped = {block.mark: own.strategy.keep or () for block in model if (own := wrapper.wrapper_of(block))}
        assert wrapped or len(model) == 1, "the plan wraps nothing"  # replaying a lone block may save nothing
        expected = {mark for mark, keep in wrapped.items() if f":{mark}#0" not in keep}
    assert ours == [expected] * len(plain), "not every wrapped block was replayed in every backward"


def check(seed):
    chooser = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(*(Block(program_from(chooser), mark) for mark in MARKS[: chooser.randrange(1, 4)]))
    replayed = collections.defaultdict(list)
    run = runner(chooser, {step[0] for block in model for step in block.program}, replayed)
    wrap = wrapping(chooser)
    try:
        agree(model, run, wrap=wrap, replays=False)  # the next line asks more
        check_replays(model, wrap.__name__, replayed)
    except Exception as error:
        raise AssertionError(f"seed {seed}, {wrap.__name__}: {[block.program for block in model]}") from error


@pytest.mark.filterwarnings("ignore:step .* peaked at")
@pytest.mark.parametrize("first", SEEDS)
def test_generated_programs(first):
    for seed in range(first, first + PER_TEST):
        check(seed)
