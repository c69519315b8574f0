"""Readers and writers of torch's switches."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_C: Any = torch._C

fastpath_enabled = functools.partial(getattr, torch.backends.mha, "_is_fastpath_enabled")
Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _flag(getter: str, setter: str) -> Setting:
    return getattr(_C, getter), getattr(_C, setter)


def _cublas_reduction(kind: str) -> Setting:
    read, write = (getattr(_C, f"_{verb}_cublas_allow_{kind}_reduced_precision_reduction") for verb in ("get", "set"))
    return read, lambda value: write(*value) if isinstance(value, tuple) else write(value)


def _precision(backend: str, operation: str) -> Setting:
    read = functools.partial(_C._get_fp32_precision_getter, backend, operation)

    def write(value: str) -> None:
        """The reader does not say whether a value is inherited. Where it can be, it is left so."""
        _C._set_fp32_precision_setter(backend, operation, "none")
        if read() != value:
            _C._set_fp32_precision_setter(backend, operation, value)

    return read, write


def _older_precision(getter: str, setter: str) -> Setting:
    """torch refuses to read one of these once it disagrees with the newer settings. It is then left alone."""
    get, put = _flag(getter, setter)

    def read() -> Any:
        try:
            return get()
        except RuntimeError:
            return None

    return read, lambda value: None if None in (value, read()) else put(value)


def general_precision_settings() -> list[Setting]:
    """Those that no kernel reads, but that change the ones in `kernel_settings`, and so are written first."""
    settings = [_older_precision("_get_float32_matmul_precision", "_set_float32_matmul_precision")]
    if torch.backends.cuda.is_built():
        settings.append(_older_precision("_get_cudnn_allow_tf32", "_set_cudnn_allow_tf32"))
    return [*settings, _precision("generic", "all"), _precision("cuda", "matmul")]


ONEDNN_ENABLED = _flag("_get_mkldnn_enabled", "_set_mkldnn_enabled")


CUDNN_ENABLED = _flag("_get_cudnn_enabled", "_set_cudnn_enabled")
DETERMINISTIC: Setting = (
    _C._get_deterministic_algorithms,
    lambda on: _C._set_deterministic_algorithms(on, warn_only=_C._get_deterministic_algorithms_warn_only()),
)


def kernel_settings() -> list[Setting]:
    """Reader and writer of each other switch that decides which bits a product or a convolution returns."""
    settings = [_precision("mkldnn", "matmul"), _precision("mkldnn", "conv")]
    if torch.backends.cuda.is_built():
        settings += [
            _flag(f"_get_{name}", f"_set_{name}")
            for name in ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "cublas_allow_fp16_accumulation")
        ]
        settings += [_cublas_reduction("fp16"), _cublas_reduction("bf16")]
        settings += [_precision("cuda", operation) for operation in ("matmul", "conv", "rnn")]
    return settings


_GLOBAL_HOOKS: Any = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks


def _read_interceptors() -> tuple | None:
    """Function modes, the default device among them, and global hooks. Nearly always there are none."""
    if not (_C._len_torch_function_stack() or _GLOBAL_HOOKS[0] or _GLOBAL_HOOKS[1]):
        return None
    return torch.overrides._get_current_function_mode_stack(), *(tuple(table.items()) for table in _GLOBAL_HOOKS)


def _write_interceptors(wanted: tuple | None) -> None:
    modes, *hooks = wanted or ((), (), ())
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)
    for table, items in zip(_GLOBAL_HOOKS, hooks):
        table.clear()
        table.update(items)


INTERCEPTORS: Setting = _read_interceptors, _write_interceptors


def attention_settings() -> list[Setting]:
    """Reader and writer of each switch that decides which operators attention calls."""
    kernels = ("flash", "math", "mem_efficient", "cudnn", "overrideable")
    return [
        *(_flag(f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}") for kernel in kernels),
        (lambda: tuple(_C._get_sdp_priority_order()), _C._set_sdp_priority_order),
        _flag("_get_math_sdp_allow_fp16_bf16_reduction", "_set_math_sdp_allow_fp16_bf16_reduction"),
    ]
