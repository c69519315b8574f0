"""Training steps that fill an 80 GB GPU, and one that waits for Python. All are in bf16, with random weights."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import nn

from benchmarks.workloads import Workload, of_class


class Size(NamedTuple):
    """What each published figure is divided by."""

    depth: int = 1
    width: int = 1
    batch: int = 1  # or its tokens
    vocabulary: int = 1


FULL, CUT = Size(), Size(depth=8, width=32, batch=64, vocabulary=256)


class Original(NamedTuple):
    model: nn.Module
    inputs: dict[str, Any]
    block_class: str

    def fresh(self) -> Workload:
        """Modules of its own on the same weights and gradients, so that rivals can take turns in one device."""
        model = copy.deepcopy(self.model, {id(weight): weight for weight in self.model.parameters()})
        return Workload(model, lambda: model(**self.inputs).loss, of_class(model, self.block_class))


def _llama(
    size: Size, *, tokens: tuple[int, int], vocabulary: int, widths: tuple[int, int], depth: int, **published: Any
) -> Original:
    config = hf.LlamaConfig(
        vocab_size=vocabulary // size.vocabulary,
        hidden_size=widths[0] // size.width,
        intermediate_size=widths[1] // size.width,
        num_hidden_layers=depth // size.depth,
        max_position_embeddings=tokens[1],
        **published,
    )
    model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    batch = torch.randint(config.vocab_size, (tokens[0], tokens[1] // size.batch))
    return Original(model, {"input_ids": batch, "labels": batch, "use_cache": False}, "LlamaDecoderLayer")


def _images(config: Any, batch: int, side: int, block_class: str) -> Original:
    model = hf.AutoModelForImageClassification.from_config(config, dtype=torch.bfloat16)
    images, labels = torch.randn(batch, 3, side, side, dtype=torch.bfloat16), torch.randint(1000, (batch,))
    return Original(model, {"pixel_values": images, "labels": labels}, block_class)


def smollm2(size: Size) -> Original:
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    return _llama(
        size, tokens=(1, 2048), vocabulary=49152, widths=(576, 1536), depth=30, tie_word_embeddings=True, **heads
    )


def resnet50(size: Size) -> Original:
    config = hf.ResNetConfig(
        embedding_size=64 // size.width,
        hidden_sizes=[width // size.width for width in (256, 512, 1024, 2048)],
        depths=[max(depth // size.depth, 1) for depth in (3, 4, 6, 3)],
        num_labels=1000,
    )
    return _images(config, 256 // size.batch, 224, "ResNetBottleNeckLayer")


def vit_large(size: Size) -> Original:
    config = hf.ViTConfig(
        hidden_size=1024 // size.width,
        intermediate_size=4096 // size.width,
        num_hidden_layers=24 // size.depth,
        num_attention_heads=16,
        num_labels=1000,
    )
    return _images(config, 128 // size.batch, 224, "ViTLayer")


_llama3 = functools.partial(_llama, vocabulary=128256, num_attention_heads=32, num_key_value_heads=8)


def llama_1b(size: Size) -> Original:
    return _llama3(size, tokens=(4, 4096), widths=(2048, 8192), depth=16, tie_word_embeddings=True)


def llama_8b_lora(size: Size) -> Original:
    import peft

    base = _llama3(size, tokens=(1, 8192), widths=(4096, 14336), depth=32)
    config = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules="all-linear", task_type="CAUSAL_LM")
    return base._replace(model=peft.get_peft_model(base.model, config, autocast_adapter_dtype=False))


# The quickest first, so that the time that they leave goes to the slowest.
WORKLOADS: dict[str, Callable[[Size], Original]] = {
    build.__name__: build for build in (resnet50, vit_large, smollm2, llama_1b, llama_8b_lora)
}


def build(name: str, size: Size, device: str) -> Original:
    torch.manual_seed(0)
    with torch.device(device):
        original = WORKLOADS[name](size)
    original.model.train()
    return original
