"""Builds a model and a step from what the command line names."""

import contextlib
import copy
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

DEFAULT_BATCH_SIZE, DEFAULT_LENGTH = 1, 512
_IMAGE_SIDE = 224

Loaded = tuple[nn.Module, Callable[[], Tensor]]

# The heads that a step can be made for, as transformers' auto classes name them, in order of preference.
_TASKS = {
    "Seq2SeqLM": "SEQ_TO_SEQ_CAUSAL_LM",
    "MaskedLM": "MASKED_LM",
    "CausalLM": "CAUSAL_LM",
    "ImageClassification": "IMAGE_CLASSIFICATION",
    "SequenceClassification": "SEQUENCE_CLASSIFICATION",
}


def load(source: str, *, trust_remote_code: bool = False, **options: Any) -> Loaded:
    """The options are `batch_size`, `length`, `dtype` and `device`, each None if it was not asked for."""
    return open_source(source, trust_remote_code).build(**options)


@dataclass(frozen=True)
class ModelSource:
    """What the command line names, read once. It can build its model any number of times."""

    _build: Callable[..., Loaded]
    config: Any = None  # a Hugging Face model's

    def build(self, **options: Any) -> Loaded:
        return self._build(**{name: value for name, value in options.items() if value is not None})

    def class_name(self) -> str:
        """Of the Hugging Face model that it builds."""
        import transformers

        return _task_of(transformers, self.config)[1]

    def positions(self) -> tuple[int, bool]:
        """How many tokens the model is made for, or 0 if that is unknown, and whether it can run more."""
        return (0, True) if self.config is None else _positions(self.config.get_text_config())


def open_source(source: str, trust_remote_code: bool) -> ModelSource:
    """`source` is `file.py:function`, or a Hugging Face name or folder."""
    file, _, function = source.rpartition(":")
    if file.endswith(".py"):
        return ModelSource(functools.partial(_call, _function_in(Path(file), function), function))
    if source.endswith(".py"):
        raise ValueError(f"name the function that returns a model and a step, as in {source}:build.")
    config = _config_of(source, trust_remote_code)
    return ModelSource(functools.partial(_from_config, source, config, trust_remote_code), config)


def _function_in(file: Path, name: str) -> Callable[..., Any]:
    if not file.is_file():
        raise FileNotFoundError(f"there is no file {file}.")
    spec = importlib.util.spec_from_file_location(f"_ckptwrap_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))  # as `python file.py` does, for its own imports
    spec.loader.exec_module(module)
    if not callable(function := getattr(module, name, None)):
        raise ValueError(f"{file} has no function {name!r}.")
    return function


def _call(function: Callable[..., Any], name: str, /, **options: Any) -> Loaded:
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        for option in sorted(options.keys() - parameters.keys()):
            raise ValueError(
                f"--{option.replace('_', '-')} would have no effect: {name}() has no parameter {option!r}."
            )
    defaults = {"batch_size": DEFAULT_BATCH_SIZE, "length": DEFAULT_LENGTH, "dtype": torch.float32, "device": "cpu"}
    required = [key for key, parameter in parameters.items() if parameter.default is parameter.empty]
    result = function(**{key: defaults[key] for key in required if key in defaults} | options)
    is_pair = isinstance(result, (tuple, list)) and len(result) == 2
    if not (is_pair and isinstance(result[0], nn.Module) and callable(result[1])):
        raise TypeError(f"{name}() must return a model and a step function, not {type(result).__name__}.")
    return result[0], result[1]


def _config_of(source: str, trust_remote_code: bool) -> Any:
    path = Path(source)
    if not path.exists() and (path.is_absolute() or source.startswith(".")):
        raise FileNotFoundError(f"there is no folder {source}.")
    if path.is_dir() and not (path / "config.json").is_file():
        raise FileNotFoundError(f"{source} has no config.json, so it is not a Hugging Face model's folder.")
    try:
        import transformers
    except ImportError:
        raise ImportError("a Hugging Face model needs transformers: pip install 'ckptwrap[transformers]'") from None
    with _asking_for_trust(source):
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=trust_remote_code)


@contextlib.contextmanager
def _asking_for_trust(source: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" not in str(error):
            raise
        raise ValueError(f"{source} needs its own code to run. If you trust it, pass --trust-remote-code.") from None


def _from_config(
    source: str,
    config: Any,
    trust_remote_code: bool,
    batch_size: int = DEFAULT_BATCH_SIZE,
    length: int | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | None = None,
) -> Loaded:
    """Weights are random, since memory and cost do not depend on them."""
    import transformers

    task = _task_of(transformers, config)[0]
    device = device or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with device, _asking_for_trust(source):
        auto = getattr(transformers, f"AutoModelFor{task}")
        model = auto.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=trust_remote_code).train()
    with device:
        if task == "ImageClassification":
            inputs = _images(model.config, batch_size, length, dtype)
        else:
            inputs = _text(model, task, batch_size, length)
    return model, lambda: model(**inputs).loss


def _task_of(transformers: Any, config: Any) -> tuple[str, str]:
    """The head that the config names, if a step can be made for it, or else the usual one; and its class's name."""
    own_code, named = getattr(config, "auto_map", None) or {}, getattr(config, "architectures", None) or ()
    classes = {}
    for task, key in _TASKS.items():
        mapping = getattr(transformers, f"MODEL_FOR_{key}_MAPPING")
        if type(config) in mapping:
            found = mapping[type(config)]
            classes[task] = [cls.__name__ for cls in (found if isinstance(found, tuple) else (found,))]
        elif f"AutoModelFor{task}" in own_code:
            classes[task] = [own_code[f"AutoModelFor{task}"].rpartition(".")[2]]
    if not classes:
        raise ValueError(
            f"no step is known for a {config.model_type!r} model. Write a function that returns the model and a "
            "step, and pass file.py:function."
        )
    pairs = [(task, name) for task, names in classes.items() for name in names]
    return next((pair for pair in pairs if pair[1] in named), pairs[0])


def _images(config: Any, batch_size: int, side: int | None, dtype: torch.dtype) -> dict[str, Any]:
    config = getattr(config, "vision_config", config)
    size = side or getattr(config, "image_size", None) or _IMAGE_SIDE
    shape = (batch_size, getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    return {"pixel_values": torch.randn(shape, dtype=dtype), "labels": torch.zeros(batch_size, dtype=torch.long)}


def _positions(config: Any) -> tuple[int, bool]:
    positions = getattr(config, "max_position_embeddings", None) or 0
    if "roberta" in config.model_type:  # its positions start after the padding index
        positions -= 2
    return max(positions, 0), positions <= 0 or bool(getattr(config, "rope_parameters", None))


def _text(model: Any, task: str, batch_size: int, length: int | None) -> dict[str, Any]:
    positions, can_run_more = _positions(config := model.config.get_text_config())
    if length is None:
        length = min(DEFAULT_LENGTH, positions) if positions > 0 else DEFAULT_LENGTH
    elif positions < length and not can_run_more:
        raise ValueError(f"a length of {length} is more than the {positions} positions that this model has.")
    tokens = torch.randint(model.get_input_embeddings().weight.shape[0], (batch_size, length))
    inputs: dict[str, Any] = {"input_ids": tokens, "labels": tokens}
    if task == "SequenceClassification":
        config.pad_token_id = getattr(config, "pad_token_id", None) or 0  # decoders look for the last real token
        config.problem_type = None
        inputs["labels"] = torch.zeros(batch_size, dtype=torch.long if config.num_labels > 1 else model.dtype)
    if task == "Seq2SeqLM":
        for name in ("decoder_start_token_id", "pad_token_id"):  # for shifting the labels
            setattr(model.config, name, getattr(model.config, name, None) or 0)
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    return inputs
