"""Builds a model and a step from what the command line names."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap.cli.batches import DEFAULT_BATCH_SIZE, DEFAULT_LENGTH, positions_of
from ckptwrap.cli.pretrained import Pretrained

Loaded = tuple[nn.Module, Callable[[], Tensor]]


@dataclass(frozen=True)
class ModelSource:
    """The function or Hugging Face config that the command line names. It can build the model any number of times."""

    function: Callable[..., Loaded]
    pretrained: Pretrained | None = None

    def build(self, **options: Any) -> Loaded:
        return self.function(**{name: value for name, value in options.items() if value is not None})

    def positions(self) -> tuple[int, bool]:
        """How many tokens the model is made for, or 0 if that is unknown, and whether it can run more."""
        return (0, True) if self.pretrained is None else positions_of(self.pretrained.config)


def open_source(source: str, trust_remote_code: bool) -> ModelSource:
    """Read `source`, which is `file.py:function` or a Hugging Face name or folder."""
    file, _, function = source.rpartition(":")
    if file.endswith(".py"):
        return ModelSource(functools.partial(_call, _function_in(Path(file), function), function))
    if source.endswith(".py"):
        raise ValueError(f"name the function that returns a model and a step, as in {source}:build.")
    pretrained = Pretrained(source, trust_remote_code)
    return ModelSource(pretrained.build, pretrained)


def _function_in(file: Path, name: str) -> Callable[..., Any]:
    if not file.is_file():
        raise FileNotFoundError(f"there is no file {file}.")
    spec = importlib.util.spec_from_file_location(f"_ckptwrap_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(file.resolve().parent))  # as `python file.py` does, for the file's own imports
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
