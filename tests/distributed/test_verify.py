"""`verify` judges a sharded or replicated model, and training goes on as if it had not been called."""

import functools
import itertools

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ckptwrap import checkpoint_wrapper, verify
from tests.distributed import jobs
from tests.distributed.jobs import KINDS, Block, Net, new, sharded, train
from tests.oracle import Log

DDP = {"ddp": {}, "ddp views": {"gradient_as_bucket_view": True}, "ddp static": {"static_graph": True}}
DDP["ddp unused"] = {"find_unused_parameters": True}
DDP["ddp static views"] = {"static_graph": True, "gradient_as_bucket_view": True}
every_kind = pytest.mark.parametrize("kind", [*KINDS, *DDP])


def build(kind, block=Block, nesting="wrapped first", **options):
    net = new(Net, block)
    if kind in KINDS:
        return sharded(kind, checkpoint_wrapper, nesting, net=net, **options)
    for part in net.blocks:
        checkpoint_wrapper(part)
    return DistributedDataParallel(net, **DDP[kind])


@functools.cache
def trained_without_verify(kind, no_sync, **options):
    return train(build(kind, **options), micro_batches=2, no_sync=no_sync)


def leaves_no_trace(kind, moment, no_sync=False, **options):
    model, verdicts = None, []

    def before(*now):
        if now == moment:
            verdicts.append(verify(model, functools.partial(jobs.loss_of, model, 50)))

    expected = trained_without_verify(kind, no_sync, **options)
    model = build(kind, **options)
    found = train(model, micro_batches=2, no_sync=no_sync, before=before)
    (verdict,) = verdicts
    assert verdict, str(verdict)
    jobs.assert_same(found, expected)
    assert found.replays == expected.replays


@every_kind
@pytest.mark.parametrize("moment", [(0, 0), (1, 1)], ids=["at first", "accumulating"])
def test_verify_passes_and_leaves_no_trace(pair, kind, moment):
    pair.run(leaves_no_trace, kind, moment)


@pytest.mark.parametrize("kind", [*KINDS, "ddp", "ddp views", "ddp unused"])
def test_verify_keeps_gradients_that_are_not_reduced_yet(pair, kind):
    pair.run(leaves_no_trace, kind, (1, 1), no_sync=True)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("moment", [(0, 0), (1, 1)], ids=["at first", "accumulating"])
def test_verify_in_mixed_precision_with_units_inside_regions(pair, kind, moment):
    pair.run(leaves_no_trace, kind, moment, no_sync=True, mixed=True, nesting="unit with units inside")


def drifting(kind, moment):
    verdicts, scales = [], Log()

    class Drifting(Block):
        def forward(self, x):
            # Only the replays of `verify` see another scale, so that the runs can be compared afterwards.
            return super().forward(x * (scales[0] if scales else 1.0))

    def step():
        scales[:] = [1.0]
        loss = jobs.loss_of(model, 50)
        scales[:] = [1 + 1e-5]  # too little for the check of a replay
        return loss

    def before(*now):
        if now == moment:
            # There the gradients stay out of `parameters()`, where a comparison would find nothing to differ.
            with jobs.unsynchronised(model):
                verdicts.append(verify(model, step))
            scales.clear()

    expected = train(build(kind, Drifting), micro_batches=2)
    model = build(kind, Drifting)
    jobs.assert_same(train(model, micro_batches=2, before=before), expected)
    return bool(verdicts[0]), str(verdicts[0])


@every_kind
def test_verify_catches_a_small_change_that_no_replay_gets_back(pair, kind):
    for passed, text in pair.run(drifting, kind, (1, 1)):
        assert not passed
        assert "gradient of" in text


def failing(kind):
    widths = Log([1])

    class Widening(Block):
        def forward(self, x):
            return super().forward(x.repeat(widths[0], 1))[: len(x)]

    def step():
        loss = jobs.loss_of(model, 50)
        widths[0] = 2
        return loss

    def restart():
        widths[0] = 1
        return step()

    def before(*now):
        if now == (1, 1):
            verdict = verify(model, restart)
            assert "the step fails" in str(verdict)
            widths[0] = 1

    expected = train(build(kind, Widening), micro_batches=2)
    model = build(kind, Widening)
    jobs.assert_same(train(model, micro_batches=2, before=before), expected)


@every_kind
def test_training_goes_on_after_a_replay_failed_in_verify(pair, kind):
    pair.run(failing, kind)


def noisy_on_one_rank(kind):
    model, turns = build(kind), itertools.count()

    def step():
        loss = jobs.loss_of(model, 50)
        return loss * (1 + 1e-5 * (next(turns) % 2)) if dist.get_rank() else loss

    return str(verify(model, step))


@pytest.mark.parametrize("kind", ["ddp", KINDS[0]])
def test_ranks_stay_in_step_if_only_one_has_noise(pair, kind):
    first, second = pair.run(noisy_on_one_rank, kind)
    assert first.startswith("all ") and second.startswith("all ") and "agree within" in second
