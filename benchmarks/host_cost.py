"""What checkpointing costs the host, as a share of the step time under torch's checkpoint on all blocks.

A GPU step lasts as long as the slower of the device and the Python that feeds it. These are real architectures at
toy width, so that a CPU kernel costs about as much as launching one on a GPU. Their peaks mean nothing.
"""

import argparse
import functools
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
import transformers as hf
from torch import nn

import ckptwrap
from benchmarks import peers, yardstick
from benchmarks.workloads import Workload, language, of_class
from ckptwrap.engine.check import waiting

WARM_UP = 2
_NARROW = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}


def _images(model: nn.Module, block: str, side: int) -> Workload:
    images, labels = torch.randn(2, 3, side, side), torch.randint(2, (2,))
    return Workload(model, lambda: model(pixel_values=images, labels=labels).loss, of_class(model, block))


def _decoder(config: Callable[..., object], **more: object) -> Workload:
    model = hf.AutoModelForCausalLM.from_config(config(num_hidden_layers=16, num_key_value_heads=1, **_NARROW, **more))
    return language(model, model.model.layers, 1, 8)


def llama() -> Workload:
    return _decoder(hf.LlamaConfig)


def llama_lora() -> Workload:
    import peft

    model, _, blocks = llama()
    config = peft.LoraConfig(r=2, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    return language(peft.get_peft_model(model, config), blocks, 1, 8)


def gpt2() -> Workload:
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=64, n_embd=16, n_head=2, n_layer=12))
    return language(model, model.transformer.h, 1, 8)


def vit() -> Workload:
    config = hf.ViTConfig(hidden_size=16, intermediate_size=32, num_attention_heads=2, image_size=8, patch_size=4)
    return _images(hf.ViTForImageClassification(config), "ViTLayer", 8)


def resnet() -> Workload:
    config = hf.ResNetConfig(embedding_size=4, hidden_sizes=[8] * 4)
    return _images(hf.ResNetForImageClassification(config), "ResNetBottleNeckLayer", 32)


def qwen3() -> Workload:
    return _decoder(hf.Qwen3Config, head_dim=8)


def mixtral() -> Workload:
    return _decoder(hf.MixtralConfig, num_local_experts=4)


def bert() -> Workload:
    model = hf.BertForMaskedLM(hf.BertConfig(**_NARROW))
    return language(model, model.bert.encoder.layer, 1, 8)


def t5() -> Workload:
    config = hf.T5Config(vocab_size=64, d_model=16, d_kv=8, d_ff=32, num_heads=2, decoder_start_token_id=0)
    model = hf.T5ForConditionalGeneration(config)
    return language(model, of_class(model, "T5Block"), 1, 8)


def convnext() -> Workload:
    return _images(hf.ConvNextForImageClassification(hf.ConvNextConfig(hidden_sizes=[8] * 4)), "ConvNextLayer", 32)


def torch_encoder() -> Workload:
    model, x = nn.Sequential(*(nn.TransformerEncoderLayer(16, 2, 32) for _ in range(12))), torch.randn(8, 1, 16)
    return Workload(model, lambda: model(x).float().square().mean(), list(model))


WORKLOADS = {f.__name__: f for f in (llama, llama_lora, gpt2, vit, resnet)}
OTHERS = {f.__name__: f for f in (qwen3, mixtral, bert, t5, convnext, torch_encoder)}


def _wrap(blocks: Sequence[nn.Module], **options: object) -> None:
    for block in blocks:
        ckptwrap.checkpoint_wrapper(block, **options)


WAYS: dict[str, Callable[[Sequence[nn.Module]], None]] = {
    "unwrapped": peers.PEERS["unwrapped"],
    "torch": peers.whole_blocks,
    "selective": peers.selective,
    "wrapper": _wrap,
    "keep": functools.partial(_wrap, keep=["matmul", "convolution", "attention"]),
    "keep=()": functools.partial(_wrap, keep=()),
}


def relative_times(steps: Mapping[str, yardstick.Step], rounds: int) -> dict[str, float]:
    """Each step's CPU time over torch's in the same round; the median, since a shared machine's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    order, shuffler = list(steps), random.Random(0)
    for _ in range(WARM_UP + rounds):
        shuffler.shuffle(order)
        for name in order:
            start = time.process_time()
            steps[name]().backward()
            times[name].append(time.process_time() - start)
    pairs = {name: list(zip(own, times["torch"]))[WARM_UP:] for name, own in times.items()}
    return {name: statistics.median(a / b for a, b in own) for name, own in pairs.items()}


def ratios(build: Callable[[], Workload], rounds: int, *, autocast: bool) -> dict[str, float]:
    steps = {}
    for name, apply in WAYS.items():
        torch.manual_seed(0)
        model, step, blocks = build()
        model.train()
        apply(blocks)
        steps[name] = torch.autocast("cpu", torch.bfloat16)(step) if autocast else step
    return relative_times(steps, rounds)


def main() -> None:
    known = WORKLOADS | OTHERS
    parser = argparse.ArgumentParser(prog="python -m benchmarks.host_cost", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=known, default=list(known))
    parser.add_argument("--autocast", action="store_true", help="in bf16")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--as-on-a-gpu", action="store_true", help="take and read the check's samples as a GPU does")
    options = parser.parse_args()
    if options.as_on_a_gpu:
        waiting.is_queued = lambda _: True
    torch.set_num_threads(1)
    print(f"{'':14}" + "".join(f"{way:>10}" for way in WAYS))
    rows = []
    for name in options.workloads:
        rows.append(list(ratios(known[name], options.rounds, autocast=options.autocast).values()))
        print(f"{name:14}" + "".join(f"{ratio:10.2f}" for ratio in rows[-1]), flush=True)
    print(f"{'mean':14}" + "".join(f"{statistics.mean(column):10.2f}" for column in zip(*rows)))


if __name__ == "__main__":
    main()
