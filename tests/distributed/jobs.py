"""A small model, the ways to shard and to wrap it, and a training run to compare. All of it runs on the ranks."""

import contextlib
import functools
import warnings
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from ckptwrap import _compat, checkpoint_wrapper, wrapper
from ckptwrap.block_strategy import BlockStrategy
from tests.distributed.harness import device, on_gpus, rank

WIDTH, DEPTH, STEPS = 8, 3, 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + F.dropout(self.down(F.gelu(self.up(self.norm(x)))), 0.25, self.training)


class Net(nn.Module):
    def __init__(self, block=Block, *, bare=False, order=range(DEPTH)):
        super().__init__()
        self.first = nn.Identity() if bare else nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(DEPTH))
        self.last = nn.Identity() if bare else nn.Linear(WIDTH, WIDTH)
        self.order = tuple(order)

    def forward(self, x):
        x = self.first(x)
        for index in self.order:
            x = self.blocks[index](x)
        return self.last(x)


def new(cls=Net, *args, **kwargs):
    """The same weights on both ranks, and then different dropout masks."""
    torch.manual_seed(0)
    model = cls(*args, **kwargs).to(device())
    torch.manual_seed(1 + rank())
    return model


def batch(index, rows=6):
    return torch.randn(rows, WIDTH, generator=torch.Generator().manual_seed(2 * index + rank())).to(device())


def loss_of(model, index):
    return model(batch(index)).float().square().mean()


# Wrapping


def chained(module):
    wrapper.wrap(_compat.inside_fsdp_wrapper(module), wrapper.Wrapper(BlockStrategy(chain=3)))
    return module


WRAPS = {"replay": checkpoint_wrapper, "keep": functools.partial(checkpoint_wrapper, keep="matmul"), "chain": chained}


def unwrapped(module, **_):
    return module


# Sharding

KINDS = ("fsdp2", "fsdp1", "fsdp1 original", "fairscale", "fairscale unflattened")


@functools.cache
def mesh():
    return init_device_mesh(device().type, (2,))


@functools.cache
def solo_group():
    return [dist.new_group([index]) for index in range(2)][rank()]


def shard(kind, module, *, mixed=False, solo=False, **options):
    """`solo` puts the module in a process group of one, as an expert that only this rank has."""
    if kind == "fsdp2":
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if mixed else None)
        for norm in module.modules() if mixed else ():
            if isinstance(norm, nn.BatchNorm1d):  # FSDP2 casts no buffers, and the kernel takes one precision
                norm.running_mean, norm.running_var = norm.running_mean.bfloat16(), norm.running_var.bfloat16()
        ranks = dist.DeviceMesh.from_group(solo_group(), device().type) if solo else mesh()
        return fsdp.fully_shard(module, mesh=ranks, mp_policy=policy, **options)
    group = solo_group() if solo else dist.group.WORLD
    if kind.startswith("fsdp1"):
        warnings.filterwarnings("ignore", "FSDP is switching to use `NO_SHARD`")
        precision = fsdp.MixedPrecision(*[torch.bfloat16] * 3) if mixed else None
        options.update(mixed_precision=precision, use_orig_params=kind.endswith("original"))
        return fsdp.FullyShardedDataParallel(module, group, device_id=device(), **options)
    options.update(mixed_precision=mixed, compute_device=device())
    return fairscale_fsdp()(module, group, group, flatten_parameters=kind == "fairscale", **options)


@functools.cache
def fairscale_fsdp():
    """It assumes CUDA. On a CPU only its streams are faked: sharding, hooks and collectives are real."""
    from fairscale.nn import FullyShardedDataParallel as cls
    from fairscale.nn.data_parallel import fully_sharded_data_parallel as source

    warnings.filterwarnings("ignore", module="fairscale")
    if on_gpus():
        return cls
    set_up, stream = cls._setup_streams, torch.cpu.current_stream()

    def set_up_streams(self):
        set_up(self)
        self._streams.update(fp32_to_fp16=stream, all_gather=stream, post_backward=stream)

    cls._setup_streams = set_up_streams
    source.validate_process_group = lambda *_: None
    torch.cuda.stream, torch.cuda.current_stream = torch.cpu.stream, torch.cpu.current_stream
    torch.Tensor.record_stream = lambda *_: None
    return cls


def sharded(kind, wrap, nesting="wrapped first", *, net=None, **options):
    """Each block as a unit of its own, under a sharded root."""
    net = new() if net is None else net
    unit = functools.partial(shard, kind, **options)
    for index, block in enumerate(net.blocks):
        if nesting == "wrapped first":
            block = unit(wrap(block))
        elif nesting == "sharded first":
            block = wrap(unit(block))
        elif nesting == "units inside":
            block.up, block.down = unit(block.up), unit(block.down)
            block = wrap(block)
        elif nesting == "unit with units inside":
            block.up = unit(block.up)
            block = unit(wrap(block))
        elif nesting == "root only":
            block = wrap(block)
        else:
            raise ValueError(nesting)
        net.blocks[index] = block
    return unit(net)


# Running and comparing


class Gelus(TorchDispatchMode):
    """A block has one GELU, so each that runs in backward is a block being recomputed, with `keep` or without."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten.gelu.default
        return func(*args, **kwargs or {})


def local(tensor):
    if tensor is None:
        return None
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().clone()


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


@dataclass
class Run:
    seen: dict = field(default_factory=dict)
    replays: list = field(default_factory=list)  # per backward
    collectives: int = 0

    def note(self, when, model):
        for name, parameter in model.named_parameters():
            self.seen[f"{when}: {name}"] = local(parameter)
            self.seen[f"{when}: gradient of {name}"] = local(parameter.grad)
        self.seen.update({f"{when}: {name}": local(buffer) for name, buffer in model.named_buffers()})
        self.seen[f"{when}: next draw"] = torch.rand(2, device=device())

    def backward(self, loss):
        self.seen[f"loss {len(self.replays)}"] = local(loss)
        with Gelus() as gelus:
            loss.backward()
        self.replays.append(gelus.count)


def train(model, *, micro_batches=1, no_sync=False, before=None, loss=loss_of):
    """Two optimizer steps, an evaluation, and one more step. `before(step, micro_batch)` may interfere."""
    run, start = Run(), collectives()
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1, foreach=False)
    for step in range(STEPS + 1):
        if step == STEPS:
            with torch.no_grad():
                run.seen["evaluation"] = local(model.eval()(batch(99)))
            model.train()
        for micro in range(micro_batches):
            if before is not None:
                before(step, micro)
            with unsynchronised(model) if no_sync and micro < micro_batches - 1 else contextlib.nullcontext():
                run.backward(loss(model, step * micro_batches + micro))
        run.note(f"step {step}", model)
        optimizer.step()
        optimizer.zero_grad()
    run.collectives = collectives() - start
    return run


@contextlib.contextmanager
def unsynchronised(model):
    if isinstance(model, fsdp.FSDPModule):
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)
    else:
        with model.no_sync():
            yield


def assert_same(found, expected):
    assert any("gradient" in name and value is not None and value.any() for name, value in expected.seen.items())
    assert_close(found.seen, expected.seen, rtol=0, atol=0)


def assert_replayed_to_the_same(found, expected, replays=DEPTH):
    assert_same(found, expected)
    assert not any(expected.replays)
    assert min(found.replays) >= replays, f"recomputed {found.replays} blocks, not {replays} each time"


def compare(build, wrap, *, replays=DEPTH, **training):
    """Train `build(wrap)` and `build(unwrapped)`. Each backward must recompute at least `replays` blocks."""
    expected, found = (train(build(how), **training) for how in (unwrapped, wrap))
    assert_replayed_to_the_same(found, expected, replays)
    return found, expected
