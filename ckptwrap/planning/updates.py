"""The memory that an optimizer will take: its state, and the temporaries of an update."""

import collections
import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ckptwrap import _compat
from ckptwrap.measure.meter import StorageMeter
from ckptwrap.snapshot.memory import local_bytes

_ADAM_MOMENTS = 2
_ADAM_TEMPORARIES_IN_A_LOOP = 3  # a root, its quotient, and the last weight's quotient
_STAND_IN_SHAPE = (128, 128)
_ELEMENTS_PER_SCALE = 256  # in bitsandbytes' 8-bit state


class OptimizerBytes(NamedTuple):
    """What an optimizer needs beside the weights and their gradients."""

    state: int  # the state that it has yet to allocate
    update: int  # temporaries, which are freed when its step ends


def adam_bytes(weights: Sequence[Tensor]) -> OptimizerBytes:
    """Predict torch's default Adam, which updates all weights at once on an accelerator, and one by one on a CPU."""
    sizes = [local_bytes(weight) for weight in weights]
    is_looped = all(weight.is_cpu for weight in weights)
    update = _ADAM_TEMPORARIES_IN_A_LOOP * max(sizes, default=0) if is_looped else sum(sizes)
    return OptimizerBytes(_ADAM_MOMENTS * sum(sizes), update)


def optimizer_bytes(optimizer: Any) -> OptimizerBytes:
    optimizer = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
    if _bitsandbytes_classes(optimizer):
        return OptimizerBytes(_bitsandbytes_state_bytes(optimizer), 0)  # its kernels update in place
    state = update = 0
    for group in optimizer.param_groups:
        if weights := [weight for weight in group["params"] if weight.requires_grad]:
            whole = _group_bytes(optimizer, group, weights)
            waiting = sum(local_bytes(weight) for weight in weights if not optimizer.state.get(weight))
            state += whole.state * waiting // max(sum(map(local_bytes, weights)), 1)
            update = max(update, whole.update)
    return OptimizerBytes(state, update)


def _group_bytes(optimizer: Any, group: dict[str, Any], weights: list[Tensor]) -> OptimizerBytes:
    """Find what one parameter group takes, by stepping a copy of the optimizer on stand-in weights.

    Temporaries that grow with the number of stand-ins are made for all weights at once, and the rest one at a time.
    """
    sizes = [local_bytes(weight) for weight in weights]
    try:
        (state, of_two), (_, of_three) = (_stand_ins_take(optimizer, group, weights[0], count) for count in (2, 3))
    except Exception:  # it needs a closure, or attributes that a copy lacks
        return adam_bytes(weights)
    for_each = max(of_three - of_two, 0)
    return OptimizerBytes(int(state * sum(sizes)), int(for_each * sum(sizes) + (of_two - 2 * for_each) * max(sizes)))


def _stand_ins_take(optimizer: Any, group: dict[str, Any], like: Tensor, count: int) -> tuple[float, float]:
    """One weight's state, and the temporaries of an update of `count` weights, in multiples of one weight's bytes."""
    weights = [nn.Parameter(torch.ones(_STAND_IN_SHAPE, dtype=like.dtype, device=like.device)) for _ in range(count)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    probe: Any = copy.copy(optimizer)
    settings = copy.deepcopy({name: value for name, value in group.items() if name != "params"})
    probe.state, probe.param_groups = collections.defaultdict(dict), [{**settings, "params": weights}]
    step = type(optimizer).step
    step = step.__wrapped__ if getattr(step, "hooked", False) else step  # so that no hook counts these steps
    meter, devices = StorageMeter(like.device), [] if like.is_cpu else [like.device]
    with torch.random.fork_rng(devices, device_type=like.device.type if devices else "cpu"):
        step(probe)
        with meter.running():
            step(probe)
    state = sum(leaf.nbytes for leaf in _compat.tree_leaves(probe.state[weights[0]]) if isinstance(leaf, Tensor))
    return state / weights[0].nbytes, meter.finish() / weights[0].nbytes


def _bitsandbytes_classes(optimizer: Any) -> set[str]:
    names = {cls.__name__ for cls in type(optimizer).__mro__ if cls.__module__.startswith("bitsandbytes.")}
    return names if "Optimizer8bit" in names else set()  # the base of its 32-bit optimizers too


def _bitsandbytes_state_bytes(optimizer: Any) -> int:
    """Predict bitsandbytes' state, which has 32 or 8 bits whatever the dtype, and can be set for single weights."""
    classes = _bitsandbytes_classes(optimizer)
    moments = 3 if "AdEMAMix" in classes else 2 if "Optimizer2State" in classes else 1
    # transformers asks for embeddings in 32 bits in this way, and `get_config` knows only after the first step.
    overrides = {id(getattr(module, name)): own for module, name, own in optimizer.mng.module_weight_config_triple}
    total = 0
    for group_index, group in enumerate(optimizer.param_groups):
        for index, weight in enumerate(group["params"]):
            if weight.requires_grad and not optimizer.state.get(weight):
                config = optimizer.get_config(group_index, index, group) | overrides.get(id(weight), {})
                count = local_bytes(weight) // weight.itemsize
                is_8bit = config["optim_bits"] == 8 and count >= config["min_8bit_size"]
                total += moments * (count + 4 * -(-count // _ELEMENTS_PER_SCALE) if is_8bit else 4 * count)
    return total
