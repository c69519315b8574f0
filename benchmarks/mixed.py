"""`autofit` over 200 steps that mix lengths, padding, one or two calls, and unfreezing. Then what watching costs."""

import argparse
import copy
import gc
import itertools
import random
import statistics
import time
import warnings
from typing import NamedTuple

import psutil
import torch
import torch.nn.functional as F
import transformers as hf

import ckptwrap
from benchmarks import peers, yardstick

STEPS, DEPTH, SHORTEST, LONGEST, VOCABULARY = 200, 8, 32, 256, 512


class Kind(NamedTuple):
    lengths: tuple[int, ...]  # one for each call
    is_padded: bool
    first_trained: int


def build(width: int = 64, depth: int = DEPTH) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=depth, **sizes)).train()


def step_for(model: torch.nn.Module, kind: Kind) -> yardstick.Step:
    model.requires_grad_(kind.first_trained == 0)
    model.model.layers[kind.first_trained :].requires_grad_(True)
    batches = []
    for length in kind.lengths:
        tokens = torch.randint(VOCABULARY, (2, length), generator=torch.Generator().manual_seed(length))
        mask = torch.ones_like(tokens)
        mask[0, length // 2 :] = not kind.is_padded
        batches.append({"input_ids": tokens, "attention_mask": mask, "labels": tokens, "use_cache": False})

    def step() -> torch.Tensor:
        losses = [model(**batch).loss for batch in batches]
        return losses[0] if len(losses) == 1 else -F.logsigmoid(losses[0] - losses[1])

    return step


def mixed(seed: int, share: float) -> None:
    draw = random.Random(seed)
    kinds = [
        Kind(
            tuple(draw.randint(SHORTEST, LONGEST) for _ in range(draw.choice((1, 1, 2)))),
            draw.random() < 0.5,
            (6, 3, 0)[3 * index // STEPS],
        )
        for index in range(STEPS)
    ]
    peer, model = build(), build()
    peers.whole_blocks(list(peer.model.layers), share)
    budget = int(1.05 * yardstick.peak_bytes(peer, step_for(peer, Kind((LONGEST, LONGEST), True, 0))))
    ckptwrap.autofit(model, budget, minimize="flops")
    over, silent, errors, last, worst = 0, 0, [], 0, 0
    for kind in kinds:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            peak = yardstick.peak_bytes(model, step_for(model, kind))
        over, worst = over + (peak > budget), max(worst, peak)
        silent += peak > budget and not any("over the budget" in str(each.message) for each in caught)
        if (measured := ckptwrap.status(model).peak_bytes) != last:
            errors.append(abs((last := measured) / peak - 1))
    print(
        f"seed {seed}, {share:.0%} of the blocks: {over} steps over the budget ({silent} in silence, "
        f"{ckptwrap.status(model).steps_over_budget} counted), highest {worst / budget:.3f}; {len(errors)} measured, "
        f"off by {statistics.median(errors):.1%} in the median and {max(errors):.1%} at most",
        flush=True,
    )


def host_time(depth: int, share: float, rounds: int = 520) -> None:
    """On a model so narrow that kernels take no time. The mean includes the steps that are measured."""
    model, kind = build(8, depth), Kind((8,), False, 0)
    fixed, step = copy.deepcopy(model), step_for(model, kind)
    ckptwrap.autofit(model, int(share * yardstick.peak_bytes(model, step)), minimize="flops")
    for _ in range(5):
        step().backward()
    plan = ckptwrap.status(model).plan
    steps, seconds = (step, step_for(plan.apply(fixed), kind)), ([], [])
    for index in range(rounds):
        for which in (0, 1) if index % 2 else (1, 0):
            start = time.perf_counter()
            steps[which]().backward()
            seconds[which].append(time.perf_counter() - start)
    median = statistics.median(ours / theirs for ours, theirs in zip(*seconds))
    print(
        f"budget {share:g} of the unwrapped peak, {sum(b.wrapped for b in plan.blocks)} of {depth} blocks wrapped: "
        f"{median:.3f} of the plan's host time in the median, {sum(seconds[0]) / sum(seconds[1]):.3f} in the mean",
        flush=True,
    )


def growth(steps: int = 2000) -> None:
    model = build(8, 4)
    shapes = [(batch, length) for batch in range(1, 17) for length in range(8, 8 + steps // 16)]
    random.Random(0).shuffle(shapes)
    ckptwrap.autofit(model, 0.5, minimize="flops")
    sizes = []
    for index, shape in enumerate(shapes, 1):
        tokens = torch.zeros(shape, dtype=torch.long)
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        if index % (steps // 4) == 0:
            gc.collect()
            sizes.append(f"{psutil.Process().memory_info().rss / 2**20:.0f} MiB and {len(gc.get_objects())} objects")
    print(f"after each {steps // 4} new shapes: {'; '.join(sizes)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("mixed", "host", "growth"))
    only = parser.parse_args().only
    if only in (None, "mixed"):
        for seed, share in enumerate((1.0, 0.75, 0.5)):
            mixed(seed, share)
    if only in (None, "host"):
        for depth, share in itertools.product((8, 16, 32), (0.6, 1.5)):
            host_time(depth, share)
    if only in (None, "growth"):
        growth()


if __name__ == "__main__":
    main()
