"""`autofit` over 100 batches whose lengths are spread evenly over an eightfold range, against one fixed plan."""

import random
import sys
from collections.abc import Callable

import torch
import transformers as hf

import ckptwrap
from benchmarks import yardstick

SHORTEST, LONGEST, BATCHES = 32, 256, 100


def build(attention: str) -> tuple[torch.nn.Module, Callable[[int], yardstick.Step]]:
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=512,
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=8,
        num_attention_heads=4,
        attn_implementation=attention,
    )
    model, tokens = hf.LlamaForCausalLM(config).train(), torch.randint(512, (2, LONGEST))

    def step_for(length: int) -> yardstick.Step:
        batch = tokens[:, :length].clone()
        return lambda: model(input_ids=batch, labels=batch, use_cache=False).loss

    return model, step_for


def measure(attention: str) -> None:
    lengths = [round(SHORTEST + (LONGEST - SHORTEST) * index / (BATCHES - 1)) for index in range(BATCHES)]
    model, step_for = build(attention)
    plain = sum(yardstick.flops(step_for(length)) for length in lengths)
    unwrapped = yardstick.peak_bytes(model, step_for(LONGEST))
    try:
        floor = ckptwrap.fit(model, step_for(LONGEST), 1024, progress=False).peak_bytes
    except ckptwrap.BudgetError as error:
        floor = error.floor_bytes
    budget = floor + (unwrapped - floor) // 4
    ckptwrap.fit(model, step_for(LONGEST), budget, minimize="flops", progress=False)
    fixed = sum(yardstick.flops(step_for(length)) for length in lengths) - plain

    orders = {"ascending": lengths, "descending": lengths[::-1], "shuffled": random.Random(0).sample(lengths, BATCHES)}
    for name, order in orders.items():
        ckptwrap.autofit(model, budget, minimize="flops")
        worst = max(yardstick.peak_bytes(model, step_for(length)) for length in order)
        ckptwrap.autofit(model, budget, minimize="flops")  # afresh: counting FLOPs changes the peaks
        replayed = sum(yardstick.flops(step_for(length)) for length in order) - plain
        print(
            f"{attention:6}{name:11} highest peak {worst / budget:.3f} of the budget, "
            f"replayed FLOPs {replayed / fixed:.2f} of the fixed plan's",
            flush=True,
        )


def main() -> None:
    for attention in sys.argv[1:] or ("sdpa", "eager"):
        measure(attention)


if __name__ == "__main__":
    main()
