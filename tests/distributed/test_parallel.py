"""DDP, tensor parallelism and pipelines."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ckptwrap import checkpoint, checkpoint_wrapper, verify
from tests.distributed import jobs
from tests.distributed.harness import device, on_gpus, over_nccl, rank
from tests.distributed.jobs import DEPTH, WIDTH, WRAPS, Block, Net, compare, new

every_wrap = pytest.mark.parametrize("how", WRAPS)
not_on_a_shared_gpu = pytest.mark.skipif(on_gpus() and not over_nccl(), reason="gloo cannot do this with CUDA tensors")


class WithSpare(Block):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(WIDTH, WIDTH)


def replicated(how, options, block=Block, order=range(DEPTH), **training):
    def build(wrap):
        net = new(Net, block, order=order)
        for part in net.blocks:
            wrap(part)
        return DistributedDataParallel(net, **options)

    found, expected = compare(build, WRAPS[how], replays=len(order), **training)
    assert found.collectives == expected.collectives


@every_wrap
@pytest.mark.parametrize(
    "options", [{}, {"gradient_as_bucket_view": True}, {"static_graph": True}], ids=["plain", "views", "static graph"]
)
def test_ddp_with_a_block_called_twice(pair, how, options):
    pair.run(replicated, how, options, order=(0, 1, 0, 2))


@every_wrap
@pytest.mark.parametrize("option", ["find_unused_parameters", "static_graph"])
def test_ddp_with_unused_parameters(pair, how, option):
    pair.run(replicated, how, {option: True}, WithSpare)


@every_wrap
def test_ddp_no_sync(pair, how):
    pair.run(replicated, how, {}, micro_batches=2, no_sync=True)


def around_ddp():
    compare(lambda wrap: wrap(DistributedDataParallel(new())), checkpoint_wrapper)


def test_ddp_itself_is_wrapped(pair):
    pair.run(around_ddp)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(jobs.WIDTH, jobs.WIDTH)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        self.scale.add_(x.detach().mean())
        return nn.functional.gelu(super().forward(x) * self.scale.clone()).sin()


def around_ddp_with_buffers_that_differ():
    compare(lambda wrap: wrap(DistributedDataParallel(new(Scaled))), checkpoint_wrapper, replays=1)


def test_a_replay_broadcasts_buffers_only_if_its_forward_did(pair):
    """The forward after an evaluation does not."""
    pair.run(around_ddp_with_buffers_that_differ)


class Calling(nn.Module):
    def __init__(self, inner, checkpoints):
        super().__init__()
        self.inner, self.checkpoints = inner, checkpoints

    def forward(self, x):
        return checkpoint(self.inner, x) if self.checkpoints else self.inner(x)


def ddp_inside():
    compare(lambda wrap: Calling(DistributedDataParallel(new()), wrap is not jobs.unwrapped), checkpoint_wrapper)


def test_ddp_inside_a_region(pair):
    pair.run(ddp_inside)


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(F.dropout(F.gelu(self.up(self.norm(x))), 0.25, self.training))


def split(wrap, style):
    from torch.distributed.tensor import Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    if style == "sequence":
        plan = {
            "norm": SequenceParallel(sequence_dim=0),
            "up": ColwiseParallel(input_layouts=Shard(0)),
            "down": RowwiseParallel(output_layouts=Shard(0)),
        }
    net = new(Net, Split)
    for block in net.blocks:
        wrap(parallelize_module(block, jobs.mesh(), plan))
    return net


def tensor_parallel(how, style):
    compare(lambda wrap: split(wrap, style), WRAPS[how])


@every_wrap
@pytest.mark.parametrize("style", ["tensor", pytest.param("sequence", marks=not_on_a_shared_gpu)])
def test_tensor_parallelism(pair, how, style):
    pair.run(tensor_parallel, how, style)


class Summing(Split):
    def forward(self, x):
        hidden = self.up(x)
        total = hidden.detach().sin()
        own = hidden * (total + 1)
        torch.distributed.all_reduce(total)
        torch.distributed.broadcast(first := hidden.detach().cos(), 0)
        return x + self.down(F.gelu(own) * (total * 2) * (first + 1))


def collectives(how):
    def build(wrap):
        net = new(Net, Summing)
        for block in net.blocks:
            wrap(block)
        return net

    compare(build, WRAPS[how])


@every_wrap
def test_collectives_that_write_a_blocks_tensors(pair, how):
    pair.run(collectives, how)


def verify_split():
    def before(*_):
        verdict = verify(model, lambda: jobs.loss_of(model, 50))
        assert verdict, str(verdict)

    expected = jobs.train(split(checkpoint_wrapper, "sequence"), micro_batches=2)
    model = split(checkpoint_wrapper, "sequence")
    jobs.assert_same(jobs.train(model, micro_batches=2, before=before), expected)


@not_on_a_shared_gpu
def test_verify_under_tensor_parallelism(pair):
    pair.run(verify_split)


MICRO_BATCHES = 4


def pipeline(wrap, name):
    from torch.distributed import pipelining

    per_rank = 1 if name == "Schedule1F1B" else 2
    torch.manual_seed(rank())
    parts = nn.ModuleList(nn.Sequential(wrap(Block()), wrap(Block())) for _ in range(per_rank)).to(device())
    stages = [pipelining.PipelineStage(part, 2 * i + rank(), 2 * per_rank, device()) for i, part in enumerate(parts)]
    schedule = getattr(pipelining, name)(stages[0] if per_rank == 1 else stages, MICRO_BATCHES, loss_fn=F.mse_loss)
    run, optimizer = jobs.Run(), torch.optim.SGD(parts.parameters(), lr=0.1)

    def advance(step):
        rows = jobs.batch(step, rows=4 * MICRO_BATCHES)
        return schedule.step(rows) if rank() == 0 else schedule.step(target=rows)

    # The first step infers shapes by running on uninitialised memory, which ends up in the running statistics.
    initial = copy.deepcopy(parts.state_dict())
    advance(9)
    parts.load_state_dict(initial)
    optimizer.zero_grad()
    for step in range(jobs.STEPS):
        with jobs.Gelus() as gelus:
            advance(step)
        run.replays.append(gelus.count)
        run.note(f"step {step}", parts)
        optimizer.step()
        optimizer.zero_grad()
    return run, 2 * per_rank * MICRO_BATCHES


def pipelined(how, name):
    (expected, _), (found, calls) = pipeline(jobs.unwrapped, name), pipeline(WRAPS[how], name)
    jobs.assert_same(found, expected)
    assert expected.replays[-1] == calls  # here forward is counted too
    assert found.replays[-1] >= 2 * calls


@every_wrap
@pytest.mark.parametrize("name", ["Schedule1F1B", "ScheduleInterleavedZeroBubble"])
@not_on_a_shared_gpu
def test_pipeline(pair, how, name):
    pair.run(pipelined, how, name)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.count = nn.Linear(WIDTH, WIDTH), 0

    def forward(self, x):
        self.count += 1
        return self.linear(x)


@pytest.mark.parametrize("outside", [False, True], ids=["wrapped first", "flattened first"])
def test_flattened_chain_replays_only_what_needs_gradients(outside):
    from fairscale.nn.misc import FlattenParamsWrapper

    def flattened(part, wrap):
        return wrap(FlattenParamsWrapper(part)) if outside else FlattenParamsWrapper(wrap(part))

    parts = [Counting().requires_grad_(index >= 2) for index in range(4)]
    plain = nn.Sequential(*(FlattenParamsWrapper(part) for part in copy.deepcopy(parts)))
    wrapped = nn.Sequential(*(flattened(part, checkpoint_wrapper) for part in parts))
    for step in (1, 2):
        x = torch.randn(3, WIDTH)
        for model in (plain, wrapped):
            model(x).square().sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        assert [part.count for part in parts] == [step, step, 2 * step, 2 * step]
        torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (wrapped, plain)), rtol=0, atol=0)
