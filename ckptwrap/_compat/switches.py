"""Readers and writers of torch's switches. A private switch that this torch lacks is left out, with a warning."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.backends import cuda, cudnn, mkldnn

from ckptwrap._compat.binding import exists, private
from ckptwrap._compat.dispatch import no_dispatch_modes, no_function_modes

_C: Any = torch._C

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _private(getter: str, setter: str) -> list[Setting]:
    names = f"torch._C:{getter}", f"torch._C:{setter}"
    if exists(*names):
        return [(private(names[0]), private(names[1]))]
    warnings.warn(
        f"torch {torch.__version__} has no {getter}, so a replay does not restore that setting. "
        "Do not change it between forward and backward, or upgrade ckptwrap.",
        stacklevel=2,
    )
    return []


def _attribute(owner: object, attribute: str, name: str) -> Setting:
    """The setting behind a public attribute. Private accessors are preferred, as `disable_global_flags` spares them."""
    return (
        private(f"torch._C:_get_{name}", functools.partial(getattr, owner, attribute)),
        private(f"torch._C:_set_{name}", functools.partial(setattr, owner, attribute)),
    )


def _cublas_reduction(kind: str) -> Setting:
    name = f"allow_{kind}_reduced_precision_reduction"
    read, write = _attribute(cuda.matmul, name, f"cublas_{name}")
    return read, lambda value: write(*value) if isinstance(value, tuple) else write(value)


def _precisions(backend: str, *operations: str) -> list[Setting]:
    def setting(get: Any, put: Any, operation: str) -> Setting:
        def write(value: str) -> None:
            """Set the precision, but leave it inherited if that gives the same value: the reader cannot tell."""
            put(backend, operation, "none")
            if get(backend, operation) != value:
                put(backend, operation, value)

        return functools.partial(get, backend, operation), write

    found = _private("_get_fp32_precision_getter", "_set_fp32_precision_setter")
    return [setting(get, put, operation) for get, put in found for operation in operations]


def _older_precision(get: Callable[[], Any], put: Callable[[Any], Any]) -> Setting:
    """A precision setting of torch's older API. It is left alone once torch refuses to read it beside the newer API."""

    def read() -> Any:
        try:
            return get()
        except RuntimeError:
            return None

    return read, lambda value: None if None in (value, read()) else put(value)


def general_precision_settings() -> list[Setting]:
    """The precision settings that change those in `kernel_settings`, and so must be written first."""
    settings = [_older_precision(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision)]
    if cuda.is_built():
        settings.append(_older_precision(*_attribute(cudnn, "allow_tf32", "cudnn_allow_tf32")))
    return [*settings, *_precisions("generic", "all"), *_precisions("cuda", "matmul")]


ONEDNN_ENABLED = _attribute(mkldnn, "enabled", "mkldnn_enabled")
CUDNN_ENABLED = _attribute(cudnn, "enabled", "cudnn_enabled")


def _set_deterministic(on: bool) -> None:
    """Switch deterministic algorithms without the public function, which imports the compiler."""
    write = private("torch._C:_set_deterministic_algorithms", torch.use_deterministic_algorithms)
    write(on, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())


DETERMINISTIC: Setting = (
    private("torch._C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled),  # read per call
    _set_deterministic,
)


def kernel_settings() -> list[Setting]:
    """The remaining switches that decide which bits a product or a convolution returns."""
    settings = _precisions("mkldnn", "matmul", "conv")
    if cuda.is_built():
        settings += [
            CUDNN_ENABLED,
            *(_attribute(cudnn, name, f"cudnn_{name}") for name in ("benchmark", "deterministic")),
        ]
        settings.append(_attribute(cuda.matmul, "allow_fp16_accumulation", "cublas_allow_fp16_accumulation"))
        settings += [_cublas_reduction("fp16"), _cublas_reduction("bf16")]
        settings += _precisions("cuda", "matmul", "conv", "rnn")
    return settings


_GLOBAL_HOOKS: Any = [private(f"torch.nn.modules.module:_global_forward_{name}", {}) for name in ("pre_hooks", "hooks")]


def global_forward_hooks() -> list[Any]:
    return [*_GLOBAL_HOOKS[0].values(), *_GLOBAL_HOOKS[1].values()] if _GLOBAL_HOOKS[0] or _GLOBAL_HOOKS[1] else []


def _read_interceptors() -> tuple | None:
    """The function modes, the default device among them, and the global forward hooks. None if there are none."""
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


def initialise_attention_order(device: torch.device) -> None:
    """Have torch choose an attention kernel, since its first choice reorders them on Hopper and Blackwell."""
    with no_dispatch_modes(), no_function_modes(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        heads = torch.empty(1, 1, 8, 8, dtype=torch.float16, device=device)
        with contextlib.suppress(RuntimeError):  # torch sets the order before it finds that no kernel takes these
            private("torch:_fused_sdp_choice")(heads, heads, heads)


def _direct(public: str, binding: str) -> Callable[[], Any]:
    """A reader in `torch.backends.cuda` without its Python wrapper, since each call reads it several times."""
    return private(f"torch._C:{binding}", getattr(cuda, public))


def attention_settings() -> list[Setting]:
    """The switches that decide which operators attention calls."""
    kernels = ("flash", "math", "mem_efficient", "cudnn")
    order = _private("_get_sdp_priority_order", "_set_sdp_priority_order")
    return [
        *(
            (_direct(f"{own}_sdp_enabled", f"_get_{own}_sdp_enabled"), getattr(cuda, f"enable_{own}_sdp"))
            for own in kernels
        ),
        (
            _direct("fp16_bf16_reduction_math_sdp_allowed", "_get_math_sdp_allow_fp16_bf16_reduction"),
            cuda.allow_fp16_bf16_reduction_math_sdp,
        ),
        (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
        *_private("_get_overrideable_sdp_enabled", "_set_sdp_use_overrideable"),
        *((lambda read=read: tuple(read()), write) for read, write in order),
    ]
