"""Under each of the three FSDPs, training gives the unwrapped run's bits, and blocks are recomputed."""

import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

from ckptwrap import apply_checkpointing, checkpoint, checkpoint_wrapper, remove_checkpointing
from tests.distributed import jobs
from tests.distributed.harness import rank
from tests.distributed.jobs import DEPTH, KINDS, WIDTH, WRAPS, Block, Net, compare, new, shard, sharded, train

every_kind = pytest.mark.parametrize("kind", KINDS)
every_wrap = pytest.mark.parametrize("how", WRAPS)


@functools.cache
def trained_unwrapped(kind, nesting, mixed):
    return train(sharded(kind, jobs.unwrapped, nesting, mixed=mixed))


def nested(kind, how, nesting, mixed):
    # With nothing wrapped, the order of wrapping and sharding makes no difference.
    expected = trained_unwrapped(kind, "wrapped first" if nesting == "sharded first" else nesting, mixed)
    found = train(sharded(kind, WRAPS[how], nesting, mixed=mixed))
    jobs.assert_replayed_to_the_same(found, expected)
    return found.replays[-1], found.collectives - expected.collectives


@every_kind
@pytest.mark.parametrize(
    ("how", "nesting", "mixed"),
    [
        *(("replay", nesting, mixed) for nesting in ("wrapped first", "sharded first") for mixed in (False, True)),
        ("keep", "wrapped first", True),
        ("keep", "sharded first", False),
        ("chain", "wrapped first", False),
    ],
)
def test_a_block_that_is_a_unit_is_recomputed_once_with_no_added_collective(pair, kind, how, nesting, mixed):
    assert pair.run(nested, kind, how, nesting, mixed) == [(DEPTH, 0)] * 2


@every_kind
@pytest.mark.parametrize(
    ("how", "nesting", "mixed"),
    [("replay", "units inside", True), ("keep", "unit with units inside", False), ("chain", "units inside", False)],
)
def test_units_inside_a_region(pair, kind, how, nesting, mixed):
    for _, added in pair.run(nested, kind, how, nesting, mixed):
        assert added == 0 or kind.startswith("fsdp1")  # which gathers each inner unit again for the replay


@every_kind
@every_wrap
def test_blocks_inside_one_unit(pair, kind, how):
    for replays, added in pair.run(nested, kind, how, "root only", True):
        assert added == 0
        assert replays == DEPTH or how == "chain"


def gathered_throughout(kind, how, nesting):
    options = {"reshard_after_forward": False}
    if kind.startswith("fsdp1"):
        options = {"sharding_strategy": ShardingStrategy.SHARD_GRAD_OP}
    compare(lambda wrap: sharded(kind, wrap, nesting, **options), WRAPS[how])


@every_kind
@pytest.mark.parametrize(("how", "nesting"), [("chain", "wrapped first"), ("replay", "unit with units inside")])
def test_units_that_stay_gathered_after_forward(pair, kind, how, nesting):
    pair.run(gathered_throughout, kind, how, nesting)


def bare_root(kind, how):
    compare(lambda wrap: sharded(kind, wrap, net=new(bare=True)), WRAPS[how])


@every_kind
def test_root_without_parameters(pair, kind):
    pair.run(bare_root, kind, "replay")


def whole_model(kind):
    compare(lambda wrap: wrap(sharded(kind, wrap)), checkpoint_wrapper)


@every_kind
def test_the_root_itself_is_wrapped(pair, kind):
    pair.run(whole_model, kind)


class Functional(Net):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x) if self.checkpoints else block(x)
        return self.last(x)


def as_function(kind, mixed):
    def build(wrap):
        net = new(Functional)
        net.checkpoints = wrap is not jobs.unwrapped
        return sharded(kind, jobs.unwrapped, net=net, mixed=mixed)

    compare(build, checkpoint_wrapper)


@every_kind
def test_checkpoint_calls_a_unit(pair, kind):
    pair.run(as_function, kind, mixed=True)


def experts(kind, how, where):
    def build(wrap):
        net = new()
        for index, block in enumerate(net.blocks):
            with torch.no_grad():
                block.up.weight.add_(rank())
            if where == "inside":
                block.up = shard(kind, block.up, solo=True)
            net.blocks[index] = shard(kind, wrap(block), solo=where == "beside" and index == 1)
        return shard(kind, net)

    compare(build, WRAPS[how])


@every_kind
@pytest.mark.parametrize(("how", "where"), [("replay", "beside"), ("replay", "inside"), ("keep", "beside")])
def test_experts_in_groups_of_one(pair, kind, how, where):
    pair.run(experts, kind, how, where)


def called_twice(kind, how, nesting):
    order, counters = (0, 1, 0, 2, 2), []

    def build(wrap):
        return sharded(kind, wrap, nesting, net=new(order=order))

    def read(model):
        return {vars(part).get("_checkpoint_fwd_counter") for part in model.modules() if isinstance(part, Block)}

    def loss(model, index):
        before, value = read(model), jobs.loss_of(model, index)
        counters.append((before, read(model)))
        return value

    compare(build, functools.partial(WRAPS[how], maintain_forward_counter=True), replays=len(order), loss=loss)
    assert counters[-3:] == [({0}, {1, 2})] * 3, counters


@every_kind
@pytest.mark.parametrize(("how", "nesting"), [("keep", "wrapped first"), ("replay", "unit with units inside")])
def test_a_block_called_twice_keeps_its_counter(pair, kind, how, nesting):
    pair.run(called_twice, kind, how, nesting)


class Adapted(Block):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Linear(2 * WIDTH, 2, bias=False), nn.Linear(2, WIDTH, bias=False))

    def forward(self, x):
        hidden = F.gelu(self.up(self.norm(x)))
        return x + self.down(hidden) + self.adapter(hidden)


def partly_frozen(kind, how, what):
    def build(wrap):
        net = new(Net, Block if what == "frozen block" else Adapted)
        if what == "frozen block":
            net.blocks[1].requires_grad_(False)
        elif what == "adapters as units":
            for block in net.blocks:
                block.adapter = shard(kind, block.adapter)
        return sharded(kind, wrap, net=net)

    # Only a weight's gradient needs the GELU's result, so a frozen block that keeps its products skips it.
    compare(build, WRAPS[how], replays=DEPTH - ((what, how) == ("frozen block", "keep")))


@pytest.mark.parametrize(
    ("kind", "how", "what"),
    [(kind, *case) for kind in KINDS for case in (("keep", "frozen block"), ("replay", "adapters as units"))]
    # A flat parameter is frozen whole or not at all.
    + [(kind, how, "adapters") for kind in ("fsdp2", "fsdp1 original", "fairscale unflattened") for how in WRAPS],
)
def test_frozen_weights(pair, kind, how, what):
    pair.run(partly_frozen, kind, how, what)


def accumulated(kind, nesting):
    compare(lambda wrap: sharded(kind, wrap, nesting), checkpoint_wrapper, micro_batches=2, no_sync=True)


@every_kind
def test_gradient_accumulation_without_sync(pair, kind):
    pair.run(accumulated, kind, "unit with units inside")


def applied_and_removed(kind):
    expected = train(sharded(kind, jobs.unwrapped))
    model = sharded(kind, jobs.unwrapped)
    classes = [type(part).__name__ for part in model.modules()]
    changes = [apply_checkpointing, remove_checkpointing, lambda model: apply_checkpointing(model, Block)]
    found = train(model, before=lambda step, _: changes[step](model))
    jobs.assert_same(found, expected)
    assert found.replays == [DEPTH, 0, DEPTH], found.replays
    assert [type(part).__name__ for part in model.modules()] == classes

    found = train(remove_checkpointing(sharded(kind, checkpoint_wrapper)))
    jobs.assert_same(found, expected)
    assert not any(found.replays)


@every_kind
def test_checkpointing_is_applied_to_and_removed_from_a_sharded_model(pair, kind):
    pair.run(applied_and_removed, kind)


def on_disk(how, folder):
    def build(wrap):
        return sharded("fsdp2", wrap)

    def loss(model, index):
        inputs = []
        hook = model.blocks[0].register_forward_pre_hook(
            lambda _, args: inputs.append(weakref.ref(args[0].untyped_storage()))
        )
        value = model(jobs.batch(index, rows=2**15)).square().mean()
        hook.remove()
        freed.append(inputs[0]() is None)
        return value

    freed = []
    compare(build, functools.partial(WRAPS[how], offload=folder), loss=loss)
    assert freed == [False] * 3 + [True] * 3, freed


@pytest.mark.parametrize("how", ["replay", "keep"])
def test_disk_tier_under_fsdp2(pair, how, tmp_path):
    pair.run(on_disk, how, str(tmp_path))
