"""`exact=False` on long sequences: a narrow Llama's floor, and the longest sequence that smollm2 trains on in 1 GiB."""

import argparse
import copy
import functools

import torch
import transformers as hf
from torch import nn

from benchmarks import peers, workloads, yardstick
from benchmarks.longest import fit_at_floor, longest, step_of
from benchmarks.rivals import restart_with_steady_malloc

BUDGET_BYTES = 2**30
WIDTH, TOKENS = 128, 4096
PLANNED_TOKENS = 3072  # the floor's plan serves any length, and planning at the longest would take an hour


def floor(options: argparse.Namespace) -> None:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 448, "num_attention_heads": 4, "num_key_value_heads": 1}
    for family in ("llama", "qwen3", "phi3", "gemma2"):
        torch.manual_seed(0)
        config = hf.AutoConfig.for_model(
            family, vocab_size=4000, num_hidden_layers=4, head_dim=32, pad_token_id=0, **sizes
        )
        peer = hf.AutoModelForCausalLM.from_config(config).train()
        models = {"torch": peer, "ours": copy.deepcopy(peer), "ours, disk": copy.deepcopy(peer)}
        peers.whole_blocks(list(peer.model.layers))
        steps = {name: (torch.manual_seed(1), step_of(model, TOKENS))[1] for name, model in models.items()}
        fit_at_floor(models["ours"], steps["ours"])
        fit_at_floor(models["ours, disk"], steps["ours, disk"], offload="disk")
        peaks = {name: yardstick.peak_bytes(models[name], step) / (4 * WIDTH * TOKENS) for name, step in steps.items()}
        pairs = zip(models["ours"].parameters(), peer.parameters())
        error = max(float((own.grad - other.grad).norm() / other.grad.norm()) for own, other in pairs)
        seconds = yardstick.seconds(steps, options.rounds)
        figures = (f"{name} {peaks[name]:.1f} at {seconds[name] / seconds['torch']:.2f} of the time" for name in steps)
        print(f"{family}, in hidden states: {'; '.join(figures)}. Gradients differ by {error:.1e} at most", flush=True)


def _peak_at(model: nn.Module, length: int) -> int:
    return yardstick.peak_bytes(model, step_of(model, length))


def _report(name: str, model: nn.Module, start: tuple[int, int], unit: int) -> None:
    length, peak = longest(functools.partial(_peak_at, model), BUDGET_BYTES, start, unit)
    print(f"{name:24}{length:7} tokens, {peak / 2**20:.0f} MiB", flush=True)


def longest_for_peers(options: argparse.Namespace) -> None:
    for name, apply in peers.PEERS.items():
        model, _, blocks = workloads.build("smollm2", options.depth)
        apply(blocks)
        _report(name, model, (512, 576), 8)


def longest_for_fit(options: argparse.Namespace) -> None:
    model = workloads.build("smollm2", options.depth).model
    print(fit_at_floor(model, step_of(model, PLANNED_TOKENS), minimize="flops"), flush=True)
    _report("fit, exact=False", model, (PLANNED_TOKENS, 4096), 128)


PARTS = {"floor": floor, "peers": longest_for_peers, "fit": longest_for_fit}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_sequences", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--depth", type=int, help="of smollm2")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    restart_with_steady_malloc()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
