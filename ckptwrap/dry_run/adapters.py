"""LoRA and quantised weights for a model in a dry run, from the libraries that the real one will use."""

import importlib.util
import re
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ckptwrap import _compat
from ckptwrap.snapshot.memory import local_bytes

QUANTIZERS = ("nf4", "int8")
ALL_LINEAR = "all-linear"
_INT8_THRESHOLD = 6.0  # transformers' default
_PEFT_TASKS = {"CausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}


class Quantization(NamedTuple):
    """The settings of bitsandbytes that decide what a model holds."""

    kind: str  # "nf4", "fp4" or "int8"
    compute_dtype: torch.dtype | None = None  # None is that of the weights
    is_double: bool = False  # whether the scales are quantised too
    skipped: Sequence[str] | None = None  # patterns for the layers that stay as they are; None is the output head


class Adapted(NamedTuple):
    """What a dry run has decided about a model's adapters, which the real model must share."""

    is_prepared: bool = False  # by `prepare_model_for_kbit_training`
    peft_task: str | None = None


def import_libraries(*, needs_peft: bool, needs_bitsandbytes: bool) -> None:
    """Import peft and bitsandbytes before a dry run, so that the tensors that they make on import are real."""
    try:
        if needs_peft or needs_bitsandbytes:  # peft imports it if it is there
            _import_bitsandbytes(is_needed=needs_bitsandbytes)
        if needs_peft:
            importlib.import_module("peft")
    except ImportError as error:
        raise ImportError(f"LoRA and quantising need {error.name}: pip install 'ckptwrap[lora]'") from error


def _import_bitsandbytes(*, is_needed: bool) -> None:
    """Import bitsandbytes with the package `kernels` hidden, or it would download a kernel that no dry run needs."""
    if "bitsandbytes" not in sys.modules and (is_needed or importlib.util.find_spec("bitsandbytes")):
        _compat.import_bitsandbytes_offline()


def _base_of(model: nn.Module) -> Any:
    """The model inside peft's wrapper, if there is one."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]


def is_quantized(model: nn.Module) -> bool:
    return any(getattr(model, f"is_loaded_in_{bits}bit", False) for bits in (4, 8))


def peft_task(model: nn.Module) -> str | None:
    """The `task_type` of peft's config for this model, or None if peft has no wrapper that suits it."""
    if not hasattr(base := _base_of(model), "config"):
        return None
    if getattr(base.config, "is_encoder_decoder", False) and base.can_generate():
        return "SEQ_2_SEQ_LM" if base.main_input_name == "input_ids" else None  # peft's wrapper passes only tokens
    return next((task for ending, task in _PEFT_TASKS.items() if type(base).__name__.endswith(ending)), None)


def with_lora(model: nn.Module, rank: int, targets: str | Sequence[str], dropout: float) -> nn.Module:
    """Add LoRA adapters and return peft's model. Layers are replaced in place, so an existing step runs them too."""
    peft = importlib.import_module("peft")
    if hasattr(model, "peft_config"):
        raise ValueError(f"{type(model).__name__} has adapters already. Leave out lora.")
    if not isinstance(targets, str):  # peft passes over a name that matches nothing, if another matches
        names = [f".{name}" for name, _ in model.named_modules()]
        if unknown := [target for target in targets if not any(name.endswith(f".{target}") for name in names)]:
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in _layers(model)))
            raise ValueError(f"{type(model).__name__} has no layer {unknown[0]!r} for adapters. It has {known}.")
        targets = [*targets]
    config = peft.LoraConfig(r=rank, target_modules=targets, lora_dropout=dropout, task_type=peft_task(model))
    return peft.get_peft_model(model, config)


def prepare_for_kbit_training(model: nn.Module) -> None:
    """Run peft's `prepare_model_for_kbit_training`, but leave the adapters that the model already has trainable."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    checkpoints = bool(getattr(model, "supports_gradient_checkpointing", False))
    importlib.import_module("peft").prepare_model_for_kbit_training(_base_of(model), checkpoints)
    for weight in trained if hasattr(model, "peft_config") else ():
        weight.requires_grad_()


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: part
        for name, part in model.named_modules()
        if (isinstance(part, nn.Linear) or type(part).__name__ == "Conv1D") and ".lora_" not in name
    }


def linear_layers(model: nn.Module, skipped: Sequence[str] | None = None) -> dict[str, Any]:
    """The layers that transformers quantises. By default that leaves out the head and the last module with weights."""
    model, spared = _base_of(model), list[nn.Module]()
    if skipped is None:
        spared = [part for name, part in model.named_modules() if [*part.parameters(False)] and ".lora_" not in name][
            -1:
        ]
        if (head := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
            spared += head.modules()
    patterns = [*(skipped or ()), *(getattr(model, "_keep_in_fp32_modules", None) or ())]

    def is_skipped(name: str) -> bool:
        if ".modules_to_save." in name or name.endswith(".original_module"):  # peft trains a copy of this layer
            return True
        name = name.removesuffix(".base_layer")
        return any(re.match(rf"(?:{pattern})(\.|$)", name) or name.endswith(pattern) for pattern in patterns)

    plain = {name: part for name, part in _layers(model).items() if type(part).__name__ in ("Linear", "Conv1D")}
    return {name: part for name, part in plain.items() if part not in spared and not is_skipped(name)}


def quantisable_share(model: nn.Module) -> float:
    """The share of the weights' bytes that is in linear layers. Experts stored as one tensor do not count."""
    quantisable = sum(local_bytes(layer.weight) for layer in linear_layers(model).values())
    return quantisable / max(sum(map(local_bytes, model.parameters())), 1)


def quantize(model: nn.Module, settings: Quantization) -> None:
    """Replace the linear layers in place, as loading with these settings would. LoRA's adapters stay on them."""
    base, bits = _base_of(model), 8 if settings.kind == "int8" else 4
    if is_quantized(model):
        raise ValueError(f"{type(base).__name__} is quantised already. Leave out quantize.")
    if not (layers := linear_layers(model, settings.skipped)):
        raise ValueError(f"{type(base).__name__} has no linear layer to quantise.")
    for name, layer in layers.items():
        base.set_submodule(name, _packed(layer, settings))
        if name.endswith(".base_layer"):
            _switch_adapter(base.get_submodule(name.removesuffix(".base_layer")), bits)
    setattr(base, f"is_loaded_in_{bits}bit", True)  # peft chooses its layers by this attribute


def _packed(layer: Any, settings: Quantization) -> nn.Module:
    bnb = importlib.import_module("bitsandbytes")
    weight = (layer.weight if isinstance(layer, nn.Linear) else layer.weight.T).detach().contiguous()
    sizes = *weight.shape[::-1], layer.bias is not None
    if settings.kind == "int8":
        packed = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=_INT8_THRESHOLD, device="meta")
        packed.weight = bnb.nn.Int8Params(weight, requires_grad=False, has_fp16_weights=False)
    else:
        options = {"compress_statistics": settings.is_double, "quant_type": settings.kind}
        packed = bnb.nn.Linear4bit(*sizes, settings.compute_dtype or weight.dtype, device="meta", **options)
        packed.weight = bnb.nn.Params4bit(weight, requires_grad=False, module=packed, **options)
    packed.bias = layer.bias
    return packed.to(weight.device).train(layer.training)


def _switch_adapter(adapter: Any, bits: int) -> None:
    """Give a LoRA layer the class that peft uses on a quantised layer. Both classes have the same state."""
    if type(adapter) is not importlib.import_module("peft.tuners.lora").Linear:
        raise ValueError(f"quantize takes LoRA's adapters alone, not those of {type(adapter).__module__}.")
    classes = importlib.import_module("peft.tuners.lora.bnb")
    adapter.__class__, adapter.fan_in_fan_out = classes.Linear4bit if bits == 4 else classes.Linear8bitLt, False
