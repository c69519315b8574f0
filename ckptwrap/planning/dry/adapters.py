"""LoRA and quantised weights for a model in a dry run, from the libraries that the real one will use."""

import importlib.util
import logging
import sys
from typing import Any

import torch
from torch import nn

from ckptwrap.snapshot.memory import local_bytes

QUANTIZERS = ("nf4", "int8")
_INT8_THRESHOLD = 6.0  # transformers' default
_PEFT_TASKS = {"CausalLM": "CAUSAL_LM", "LMHeadModel": "CAUSAL_LM", "SequenceClassification": "SEQ_CLS"}


def import_libraries(lora: int | None, quantize: str | None) -> None:
    """Before the dry run, so that what they make on import is real."""
    try:
        if quantize is not None or lora is not None:  # peft imports it if it is there
            _import_bitsandbytes(is_needed=quantize is not None)
        if lora is not None:
            importlib.import_module("peft")
    except ImportError as error:
        raise ImportError(f"LoRA and quantising need {error.name}: pip install 'ckptwrap[lora]'") from error


def _import_bitsandbytes(*, is_needed: bool) -> None:
    """Without the package `kernels`, through which it would download a kernel that a dry run does not need."""
    if "bitsandbytes" not in sys.modules and (is_needed or importlib.util.find_spec("bitsandbytes")):
        loaded, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
        (logger := logging.getLogger("bitsandbytes.backends.cpu.ops")).disabled = True  # it would ask for that package
        try:
            importlib.import_module("bitsandbytes")
        finally:
            logger.disabled = False
            del sys.modules["kernels"]
            sys.modules.update({"kernels": loaded} if loaded else {})


def adapted(model: nn.Module, lora: int | None, quantize: str | None) -> nn.Module:
    """The model's layers are replaced in place, so its step still runs them."""
    if quantize is not None:
        _quantize(model, quantize)
    if lora is None:
        return model
    peft = importlib.import_module("peft")
    if hasattr(model, "peft_config"):
        raise ValueError(f"{type(model).__name__} has adapters already. Leave out lora.")
    task = next((task for ending, task in _PEFT_TASKS.items() if type(model).__name__.endswith(ending)), None)
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False) and model.can_generate():  # type: ignore[operator]
        task = "SEQ_2_SEQ_LM"
    config = peft.LoraConfig(r=lora, target_modules="all-linear", task_type=task if hasattr(model, "config") else None)
    return peft.get_peft_model(model, config)


def linear_layers(model: nn.Module) -> dict[str, Any]:
    """Those that transformers quantises: all but the output head and the last module with weights."""
    last = [part for part in model.modules() if [*part.parameters(False)]][-1:]
    spared = [*last, getattr(model, "get_output_embeddings", lambda: None)()]
    return {
        name: part
        for name, part in model.named_modules()
        if (type(part) is nn.Linear or type(part).__name__ == "Conv1D") and part not in spared and ".lora_" not in name
    }


def quantisable_share(model: nn.Module) -> float:
    """Of its weights' bytes. Experts that are one tensor, as in transformers, are not linear layers."""
    quantisable = sum(local_bytes(layer.weight) for layer in linear_layers(model).values())
    return quantisable / max(sum(map(local_bytes, model.parameters())), 1)


def _quantize(model: nn.Module, kind: str) -> None:
    bnb = importlib.import_module("bitsandbytes")
    if hasattr(model, "peft_config"):
        raise ValueError(f"{type(model).__name__} has adapters already. Build it without, and give their rank as lora.")
    if not (layers := linear_layers(model)):
        raise ValueError(f"{type(model).__name__} has no linear layer to quantise.")
    for name, layer in layers.items():
        weight = (layer.weight if type(layer) is nn.Linear else layer.weight.T).detach().contiguous()
        sizes = *weight.shape[::-1], layer.bias is not None
        packed: Any
        if kind == "nf4":
            options = {"compress_statistics": False, "quant_type": kind}
            packed = bnb.nn.Linear4bit(*sizes, weight.dtype, device="meta", **options)
            packed.weight = bnb.nn.Params4bit(weight, requires_grad=False, module=packed, **options)
        else:
            packed = bnb.nn.Linear8bitLt(*sizes, has_fp16_weights=False, threshold=_INT8_THRESHOLD, device="meta")
            packed.weight = bnb.nn.Int8Params(weight, requires_grad=False, has_fp16_weights=False)
        packed.bias = layer.bias
        model.set_submodule(name, packed.to(torch.device("cpu")).train(layer.training))
    setattr(model, f"is_loaded_in_{4 if kind == 'nf4' else 8}bit", True)  # peft goes by it
