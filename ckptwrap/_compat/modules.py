"""The insides of `nn.Module`."""

import copyreg
import functools
import operator
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ckptwrap._compat.parallel import derives_from, is_sharding
from ckptwrap._compat.tensors import _PYTHON_KEY

_C: Any = torch._C

PARAMETER_TABLE = "_parameters"
MODULE_TABLES = (PARAMETER_TABLE, "_buffers", "_modules")
HOOK_TABLES = tuple(name for name in vars(nn.Module()) if "hooks" in name and "state_dict" not in name)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


@functools.lru_cache(maxsize=1024)
def _class_runs_apart(cls: type) -> bool:
    compiled = derives_from(cls, "torch._dynamo.eval_frame", "OptimizedModule")
    return compiled or is_sharding(cls) or issubclass(cls, torch.jit.ScriptModule)


def checkpoints_in_call(cls: type) -> bool:
    """Whether it is a layer of a transformers release, such as 5.17, that checkpoints around `forward`, not in it."""
    layer = getattr(sys.modules.get("transformers.modeling_layers"), "GradientCheckpointingLayer", nn.Module)
    return cls.__call__ is layer.__call__ is not nn.Module.__call__


def slot_names(cls: type) -> list[str]:
    return copyreg._slotnames(cls)  # type: ignore[attr-defined]


_CALL_CODE = nn.Module._call_impl.__code__


def calling_module(limit: Any) -> nn.Module | None:
    """The innermost module being called, looking no further out than the frame `limit`.

    Reading the stack costs a tenth of what hooks on every submodule would, and changes no module.
    """
    frame: Any = sys._getframe(2)
    while frame is not limit and frame is not None:
        if frame.f_code is _CALL_CODE:
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


current_frame = sys._getframe
module_tables = operator.itemgetter(*MODULE_TABLES)
hook_tables = operator.itemgetter(*HOOK_TABLES)


def recordable_children(module: nn.Module, is_entered: bool) -> dict[str, Any] | None:
    """None if calling it does more than its operators show, or a parameter, such as a DTensor, is made of tensors."""
    state = module.__dict__
    if not is_entered and (state.get("_compiled_call_impl") or _class_runs_apart(type(module))):  # type: ignore[arg-type]
        return None
    for weight in state["_parameters"].values():
        if type(weight) is not nn.Parameter and weight is not None and _C._dispatch_keys(weight).has(_PYTHON_KEY):
            return None
    return state["_modules"]


def parametrization_cache() -> dict | None:
    """What `parametrize.cached()` holds, or None outside it."""
    return parametrize._cache if parametrize._cache_enabled else None


def swap_parametrization_cache(depth: int, cache: dict) -> tuple[int, dict]:
    earlier = parametrize._cache_enabled, parametrize._cache
    parametrize._cache_enabled, parametrize._cache = depth, cache
    return earlier


def has_output_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)
