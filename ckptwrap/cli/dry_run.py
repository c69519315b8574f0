"""The command's answer from dry runs."""

import argparse
import functools
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ckptwrap.cli import loading
from ckptwrap.measure.dry import gpus
from ckptwrap.measure.dry.assumptions import AS_BUILT
from ckptwrap.measure.sandbox import without_full_collections
from ckptwrap.planning.dry.estimate import estimate_on
from ckptwrap.planning.dry.largest import LargestSearch
from ckptwrap.planning.dry.options import Device, EstimateOptions
from ckptwrap.planning.dry.result import Estimate
from ckptwrap.planning.printing import progress_bar

FLAGS = ("dry_run", "gpu", "lora", "quantize", "optimizer", "shards", "largest")  # each asks for a dry run
_MOST_SIZE = 2**20


@without_full_collections()  # imports would set off several, each over millions of objects
def answer(flags: argparse.Namespace, sizes: dict[str, Any]) -> Estimate:
    """`sizes` are the flags that go to the model's builder."""
    device = _device(flags.gpu, sizes["device"])
    options = EstimateOptions(
        flags.budget,
        flags.optimizer or "adamw",
        flags.shards or 1,
        flags.lora,
        flags.quantize,
        flags.blocks,
        flags.minimize,
        flags.offload,
        exact=not flags.inexact,
    )
    source = loading.open_source(flags.model, flags.trust_remote_code)
    on_the_cpu = {"device": torch.device("cpu")} if source.config is not None or sizes["device"] else {}
    build = functools.partial(source.build, **sizes | on_the_cpu)
    positions, can_run_more = source.positions()
    with progress_bar(sys.stderr.isatty()) as on_step:
        if flags.largest is None:
            result = estimate_on(device, build, options, on_step)
        elif flags.largest == "length":
            most = _MOST_SIZE if can_run_more else positions
            result = LargestSearch(build, "length", most, device, options, on_step).run(loading.DEFAULT_LENGTH)
        else:
            result = LargestSearch(build, "batch_size", _MOST_SIZE, device, options, on_step).run(1)
    if source.config is None:
        return result
    given = (note for note in result.notes if not note.startswith(AS_BUILT.partition("{")[0]))  # the first says it
    sizes = sizes | {name: size or None for name, size in (result.largest or {}).items()}
    return replace(result, notes=(*_about_the_build(source, sizes, flags.quantize), *given))


def _about_the_build(source: loading.ModelSource, sizes: dict[str, Any], quantize: str | None) -> Iterator[str]:
    """What was built, and where that is not what the config describes."""
    config, positions, name = source.config, source.positions()[0], source.class_name()
    dtype, stored = (str(each).removeprefix("torch.") for each in (sizes["dtype"] or torch.float32, config.dtype))
    length = f"{sizes['length']:,}" if sizes["length"] else "the default length"
    yield f"This is for {name} in {dtype}, on a random batch of {sizes['batch_size'] or 1} x {length} with no padding."
    if config.architectures and name not in config.architectures:
        yield f"The config names {config.architectures[0]}, which may hold more. For that, pass file.py:function."
    elif config.get_text_config() is not config and not config.is_encoder_decoder:
        yield "The batch is text alone. For images or audio, pass file.py:function."
    if sizes["dtype"] is None and stored in ("bfloat16", "float16"):
        yield f"The config's weights are in {stored}. For that, pass --dtype {stored}."
    if quantize is None and getattr(config, "quantization_config", None):
        yield "The config's quantisation is not counted. For bitsandbytes', pass --quantize."
    if 0 < positions < (sizes["length"] or 0):
        yield f"The config is for {positions:,} positions."


def _device(gpu: str | None, asked: torch.device | None) -> Device:
    if asked is None:
        return Device.named(gpu)
    if asked.type == "cpu" and gpu is None:
        return Device.of_the_cpu()
    if asked.type == "cuda" and (gpu is not None or gpus.installed() is not None):
        return Device.named(gpu)
    raise ValueError(f"a dry run is for the CPU or for the card that --gpu names, so leave out --device {asked}.")
