"""Time and peak of smollm2's output head and loss: plain, chunked, and torch's `linear_cross_entropy`."""

import argparse
import copy

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks import yardstick
from ckptwrap.chunked import ChunkedHead
from ckptwrap.modules import routing

WIDTH, VOCABULARY = 576, 49152


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args(argv)

    torch.manual_seed(0)
    plain = nn.Linear(WIDTH, VOCABULARY, bias=False)
    chunked = copy.copy(plain)  # shares the weight
    routing.attach(chunked, ChunkedHead())
    hidden = nn.Parameter(torch.randn(options.tokens, WIDTH))
    labels = torch.randint(VOCABULARY, (options.tokens,))
    steps = {
        "plain": lambda: F.cross_entropy(plain(hidden), labels),
        "ckptwrap": lambda: F.cross_entropy(chunked(hidden), labels),
    }
    if hasattr(F, "linear_cross_entropy"):
        # Without options, torch runs the unchunked reference.
        chunking = nn.LinearCrossEntropyOptions()
        steps["linear_cross_entropy"] = lambda: F.linear_cross_entropy(hidden, plain.weight, labels, options=chunking)

    parameters = nn.ParameterList([hidden, plain.weight])
    peaks = {name: yardstick.peak_bytes(parameters, step) for name, step in steps.items()}
    seconds = yardstick.seconds(steps, options.rounds)
    print(f"{options.tokens} tokens, {VOCABULARY} x {WIDTH} head, fp32, forward and backward\n")
    print("| Loss | Seconds | Peak (MiB) |\n|---|---:|---:|")
    for name in steps:
        print(f"| {name} | {seconds[name]:.2f} | {peaks[name] / 2**20:.0f} |")


if __name__ == "__main__":
    main()
