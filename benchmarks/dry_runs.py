"""`estimate` against real steps and against a published formula, and what it takes for a model of 70B parameters."""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

import ckptwrap
from benchmarks import workloads, yardstick

LLAMA_70B = {"vocab_size": 128256, "hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072}
QLORA = "--lora 16 --quantize nf4"
COMMANDS = (
    "--length 8192",
    "--length 8192 --shards 16",
    f"--length 8192 {QLORA}",
    f"--length 8192 {QLORA} --inexact",
    f"--length 22016 {QLORA} --inexact",
    "--shards 16 --largest batch-size",
    f"{QLORA} --largest length",
    f"{QLORA} --inexact --largest length",
)


class PublishedLayer(nn.Module):
    """The transformer layer that Korthikanti et al. 2022 count, in "Reducing Activation Recomputation", section 4.1."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))

    def forward(self, x: Tensor) -> Tensor:
        length, batch, _ = x.shape
        q, k, v = self.qkv(self.first(x)).view(length, batch * self.heads, -1).transpose(0, 1).chunk(3, -1)
        mixed = F.dropout((q @ k.mT).softmax(-1), 0.1) @ v
        x = x + F.dropout(self.out(mixed.transpose(0, 1).reshape(x.shape)), 0.1)
        return x + self.mlp(self.second(x))


def over_the_formula(length: int, batch: int, width: int, heads: int) -> float:
    """What one more layer adds to a GPU's unwrapped peak, over sbh(34 + 5as/h)."""

    def peak(depth: int) -> int:
        def build() -> tuple[nn.Module, yardstick.Step]:
            model = nn.Sequential(*(PublishedLayer(width, heads) for _ in range(depth))).half()
            x = torch.randn(length, batch, width, dtype=torch.half, requires_grad=True)
            return model, lambda: model(x).sum()

        return ckptwrap.estimate(build, gpu="4 TiB", progress=False).profile.unwrapped_peak_bytes

    return (peak(4) - peak(3)) / (length * batch * width * (34 + 5 * heads * length / width))


def formula(_: argparse.Namespace) -> None:
    for name, sizes in {"22B": (2048, 4, 6144, 64), "GPT-3": (2048, 1, 12288, 96), "small": (512, 2, 512, 8)}.items():
        print(f"{name}: {over_the_formula(*sizes):.4f} of the formula", flush=True)


def steps(options: argparse.Namespace) -> None:
    print("| Workload | Unwrapped, MiB | Estimate / real | Plans: estimate / real | Real / budget |")
    print("|---" * 5 + "|")
    for name in options.workloads:

        def build(name: str = name) -> tuple[nn.Module, yardstick.Step]:
            return workloads.build(name, options.depth)[:2]

        model, step = build()
        unwrapped, ratios, shares = yardstick.peak_bytes(model, step), [], []
        for budget, exact in ((0.7, True), (1024, True), (1024, False)):  # the last two give the floors
            result = ckptwrap.estimate(build, budget, exact=exact, progress=False)
            real = yardstick.peak_bytes(result.plan.apply(model), step)
            ratios.append(f"{result.plan.peak_bytes / real:.4f}")
            shares.append(f"{real / result.plan.budget_bytes:.4f}")
        cells = f"{unwrapped / 2**20:,.0f}", f"{result.profile.unwrapped_peak_bytes / unwrapped:.4f}"
        print("", f"`{name}`", *cells, ", ".join(ratios), ", ".join(shares), "", sep=" | ", flush=True)


def large(_: argparse.Namespace) -> None:
    print("| Flags | Answer | Seconds | Resident, MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        hf.LlamaConfig(**LLAMA_70B).save_pretrained(folder)
        for flags in COMMANDS:
            command = [sys.executable, "-m", "ckptwrap", folder, "--gpu", "H100", "--dtype", "bf16", *flags.split()]
            start, run = time.monotonic(), subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
            answer, usage = run.stdout.read().partition("\n")[0], os.wait4(run.pid, 0)[2]
            print(f"| `{flags}` | {answer} | {time.monotonic() - start:.0f} | {usage.ru_maxrss >> 10} |", flush=True)


PARTS = {part.__name__: part for part in (formula, steps, large)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dry_runs", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=workloads.WORKLOADS, default=list(workloads.WORKLOADS))
    parser.add_argument("--depth", type=int)
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
