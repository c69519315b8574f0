"""`estimate`: will a step fit a device, and with what plan? Nothing takes the memory that it counts."""

import gc
import math
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from torch import nn

from ckptwrap.measure.dry.trials import DryStep
from ckptwrap.modules.blocks import Selector
from ckptwrap.planning.budget import Budget
from ckptwrap.planning.dry.built import Build, BuiltStep
from ckptwrap.planning.dry.options import Device, EstimateOptions
from ckptwrap.planning.dry.remedies import find_remedies
from ckptwrap.planning.dry.result import Alternative, Estimate
from ckptwrap.planning.plan import Plan
from ckptwrap.planning.printing import progress_bar
from ckptwrap.planning.sizes import format_bytes
from ckptwrap.snapshot import walk

_LEAST_QUANTISED_SHARE, _MOST_BATCH_SHARE = 0.5, 0.01  # beyond these there is a note
_WITHOUT_FOREACH = {"adamw": "fused=True", "adafactor": "foreach=False"}
_UNCONFIRMED = "These figures are unconfirmed: no real GPU has checked this count of its kernels' memory."


def estimate(
    build: Build,
    budget: Budget = "auto",
    *,
    gpu: str | None = None,
    optimizer: str = "adamw",
    shards: int = 1,
    lora: int | None = None,
    quantize: str | None = None,
    blocks: Selector | None = None,
    minimize: str = "time",
    offload: str | os.PathLike | None = None,
    exact: bool = True,
    progress: bool = True,
) -> Estimate:
    """Say whether a training step fits a device, and plan it as `fit` would, without the memory or the device.

    Not fitting is an answer: the result says by how much, and which options would be enough.

    Args:
        build: Makes a new model and returns it with its step. It may be called several times. The tensors that it and
            the step make take no memory, and weights have no values.
        budget: As for `fit`. "auto" is what the device has left beside weights, gradients and the optimizer's state.
        gpu: A card's name, such as "H100", or its memory, such as "24GiB". By default, this machine.
        optimizer: "adamw", "adamw8bit", "sgd" or "adafactor".
        shards: The number of ranks that FSDP spreads the model over. Each runs the whole step.
        lora: The rank of adapters to put on every linear layer, with peft.
        quantize: "nf4" or "int8", to quantise and freeze the linear layers, with bitsandbytes.
        blocks, minimize, offload, exact, progress: As for `fit`.

    Raises:
        CheckpointError: The step needs a size that depends on computed values. The message names the line.
    """
    if not callable(build) or isinstance(build, nn.Module):
        raise TypeError(f"build must be a function that returns a model and a step, not {type(build).__name__}.")
    options = EstimateOptions(budget, optimizer, shards, lora, quantize, blocks, minimize, offload, exact)
    with progress_bar(progress) as on_step:
        return estimate_on(Device.named(gpu), build, options, on_step)


def estimate_on(device: Device, build: Build, options: EstimateOptions, on_step: Callable[[], None]) -> Estimate:
    start, built = time.monotonic(), BuiltStep(build, device, options, on_step)
    result, run = describe(built, built.plan(options)), built.run
    if not result.fits:
        remedies, notes = find_remedies(built, build, result.activations_bytes, on_step, start)
        result = replace(result, remedies=(*remedies,), notes=(*notes, *result.notes))
    del built
    walk.forget_classes()
    gc.collect()
    if nbytes := run.memory.bytes_without_values(run.failed_steps):
        note = (
            f"Something still holds {format_bytes(nbytes)} of this dry run's tensors, such as a cache. They have no "
            "values, so build the real model anew, without them."
        )
        result = replace(result, notes=(*result.notes, note))
    return result


def describe(built: BuiltStep, plan: Plan) -> Estimate:
    """Without remedies."""
    device, options, shards = built.device, built.options, built.options.shards

    def alternative(name: str, step: DryStep) -> Alternative:
        peak = step.peak_bytes
        return Alternative(name, peak, built.total_bytes(peak, options), built.has_room(peak, options), step.seconds)

    planned = built.under(plan)._replace(peak_bytes=plan.peak_bytes)  # which allows for blocks that did not run
    ways = {
        "no checkpointing": built.unwrapped,
        "torch, all blocks": built.with_torch_checkpoint(),
        "ckptwrap": planned,
    }
    alternatives = [alternative(name, step) for name, step in ways.items() if step is not None]
    own, held, profile = alternatives[-1], built.resident.on_each(shards, options.optimizer), built.profile()
    asked = built.asked_bytes()
    return Estimate(
        own.fits,
        device.name if shards == 1 else f"{device.name}, each of {shards} shards",
        device.memory_bytes,
        int(max(own.total_bytes - device.memory_bytes, plan.peak_bytes - asked, 0)),
        *held,
        activations_bytes=plan.peak_bytes,
        reserve_bytes=own.total_bytes - sum(held) - plan.peak_bytes,
        alternatives=(*alternatives,),
        remedies=(),
        notes=(*built.notes(), *_notes(built, planned)),
        profile=profile,
        plan=replace(plan, unwrapped_peak_bytes=built.unwrapped.peak_bytes),
        budget_bytes=int(asked) if asked <= built.budget_bytes() else None,
    )


def _notes(built: BuiltStep, planned: DryStep) -> Iterator[str]:
    options, resident, gpu = built.options, built.resident, built.device.hardware.gpu
    if 0 < (room := built.budget_bytes()) < built.asked_bytes() < math.inf:
        yield f"The budget is more than the device has left, so the plan is for {format_bytes(room)}."
    if built.torch_failure is not None:
        yield f"torch's checkpoint fails on this step, as it does with use_cache=True: {built.torch_failure}"
    if options.quantize is not None and built.quantisable_share < _LEAST_QUANTISED_SHARE:
        yield f"Only {built.quantisable_share:.0%} of the weights are in linear layers, and so quantised."
    if resident.batch_bytes > _MOST_BATCH_SHARE * built.device.memory_bytes:
        yield f"The reserve has {format_bytes(resident.batch_bytes)} of data from build, all taken to be on the device."
    if gpu is not None and not all(gpu.supports(weight.dtype) for weight in built.model.parameters()):
        yield f"{gpu.name} has no tensor cores for bfloat16. With float16 it is faster, and attention holds less."
    if resident.outside_bytes:
        yield f"Weights include {format_bytes(resident.outside_bytes)} outside the model, which are not sharded."
    if planned.offloaded_bytes:
        place = "host memory" if options.offload == "cpu" else "disk"
        yield f"The plan also needs {format_bytes(planned.offloaded_bytes)} of {place}. Its copies are not in the time."
    update_bytes = resident.trained_bytes // options.shards  # a temporary for every weight at once
    is_too_much = built.total_bytes(update_bytes, options) > built.device.memory_bytes
    setting = _WITHOUT_FOREACH.get(options.optimizer)
    if gpu is not None and setting and is_too_much and built.has_room(planned.peak_bytes, options):
        yield f"It fits only with the optimizer's {setting}: a foreach update takes {format_bytes(update_bytes)}."
    rates = "this machine's measured rates" if gpu is None else gpu.source
    yield f"Time is predicted by a roofline ({rates}), for the kernels of forward and backward."
    if gpu is not None:
        yield _UNCONFIRMED
