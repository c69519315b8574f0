"""`exact=False` on smollm2 with losses other than plain cross-entropy, against torch's checkpoint on all blocks."""

import argparse
import copy
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import ckptwrap
from benchmarks import peers, workloads, yardstick
from benchmarks.rivals import restart_with_steady_malloc

TOKENS, TEACHER_DEPTH = 2048, 2


def _logits(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, use_cache=False).logits[:, :-1]


def _picked(log_probabilities: Tensor, tokens: Tensor) -> Tensor:
    return log_probabilities.gather(-1, tokens[:, 1:, None]).squeeze(-1)


def dpo(models: nn.ModuleDict, tokens: Tensor) -> Tensor:
    """The reference's scores come from a pass without gradients, as with adapters that are switched off."""
    pair = tokens.view(2, -1)

    def scores() -> Tensor:
        return _picked(_logits(models["model"], pair).log_softmax(-1), pair).sum(-1)

    with torch.no_grad():
        reference = scores()
    chosen, rejected = scores() - reference
    return -F.logsigmoid(0.1 * (chosen - rejected))


def policy_gradient(models: nn.ModuleDict, tokens: Tensor) -> Tensor:
    log_probabilities = (_logits(models["model"], tokens) / 0.8).log_softmax(-1)
    entropy = -(log_probabilities.exp() * log_probabilities).sum(-1)
    return -(_picked(log_probabilities, tokens) * tokens[:, 1:].sin()).mean() - 0.01 * entropy.mean()


def distillation(models: nn.ModuleDict, tokens: Tensor) -> Tensor:
    with torch.no_grad():
        target = (_logits(models["teacher"], tokens) / 2).softmax(-1)
    return F.kl_div((_logits(models["model"], tokens) / 2).log_softmax(-1), target, reduction="sum") / tokens.numel()


def accuracy(models: nn.ModuleDict, tokens: Tensor) -> Tensor:
    logits, labels = _logits(models["model"], tokens), tokens[:, 1:]
    (logits.argmax(-1) == labels).float().mean().item()
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


LOSSES: dict[str, Callable] = {loss.__name__: loss for loss in (dpo, policy_gradient, distillation, accuracy)}


def race(name: str, options: argparse.Namespace) -> None:
    original = nn.ModuleDict({"model": workloads.build("smollm2", options.depth).model})
    if name == "distillation":
        original["teacher"] = workloads.smollm2(TEACHER_DEPTH).model.requires_grad_(False)
    tokens = torch.randint(original["model"].config.vocab_size, (1, TOKENS))

    def fresh() -> tuple[nn.ModuleDict, yardstick.Step]:
        models = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
        return models, functools.partial(LOSSES[name], models, tokens)

    peer, theirs = fresh()
    peers.whole_blocks(list(peer["model"].model.layers))
    peak, steps, peaks = yardstick.peak_bytes(peer, theirs), {"torch": theirs}, {}
    expected = [weight.grad.clone() for weight in peer["model"].parameters()]
    for label in options.budgets:
        models, steps[label] = fresh()
        plan = functools.partial(ckptwrap.fit, models, steps[label], exact=False, progress=False)
        try:
            plan({"floor": 1, "quarter": peak // 4, "same": peak}[label])
        except ckptwrap.BudgetError as error:
            plan(error.floor_bytes)
        peaks[label] = yardstick.peak_bytes(models, steps[label])
    found = [weight.grad for weight in original["model"].parameters()]
    error = max(float((own - other).norm() / other.norm()) for own, other in zip(found, expected))
    seconds = yardstick.seconds(steps, options.rounds - 1)
    print(f"{name}: torch {peak / 2**20:.0f} MiB, {seconds['torch']:.1f} s; gradients differ by {error:.1e} at most")
    for label, own in peaks.items():
        print(
            f"  {label}: {own / peak:.3f} of the peak, {seconds[label] / seconds['torch']:.3f} of the time", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.losses", description=__doc__)
    parser.add_argument("losses", nargs="*", default=list(LOSSES))
    parser.add_argument("--budgets", nargs="+", choices=("same", "quarter", "floor"), default=["same", "floor"])
    parser.add_argument("--depth", type=int)
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    restart_with_steady_malloc()
    for name in options.losses:
        race(name, options)


if __name__ == "__main__":
    main()
