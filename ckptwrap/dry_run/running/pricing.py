"""Says which kinds of kernel an operator's call launches, and how much work each has."""

import math
from typing import Any

import torch
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.devices import rates
from ckptwrap.devices.cards import Gpu
from ckptwrap.devices.rates import Kernel, Kind, padded
from ckptwrap.dry_run.running.memory import Form
from ckptwrap.engine.operators import Facts
from ckptwrap.snapshot.memory import tensor_arguments

_ATTENTION_TILE = 128  # queries or keys
_AMPERE, _HOPPER = 80, 90
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_")
_READ_FEW_ROWS = {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "index", "index_select", "gather"}
_READ_FEW_ROWS |= {"nll_loss_forward", "nll_loss_backward"}
_WRITE_FEW_ROWS = ("_index_put_impl_", "index_add_", "index_put_", "index_copy_", "scatter_", "scatter_add_")


def kernels_of(facts: Facts, args: tuple, kwargs: dict[str, Any], result: Any, gpu: Gpu | None) -> tuple[Kernel, ...]:
    """The kernels of one call on a card or, for None, on a CPU. Only the layouts of its tensors are read."""
    if facts.allocates:
        return ()
    inputs = tensor_arguments(args, {name: value for name, value in kwargs.items() if name != "out"})
    outputs, name = tensor_arguments((result,), {}), facts.name
    nbytes, dtype = _moved_bytes(facts, inputs, outputs), inputs[0].dtype if inputs else torch.float32
    if name == "gemm_4bit":  # bitsandbytes unpacks the whole weight, and then multiplies
        columns, inner = args[2]
        unpacking = Kernel(rates.FUSED, args[1].nbytes + columns * inner * dtype.itemsize)
        return unpacking, Kernel.product(args[0].numel() // inner, inner, columns, dtype)
    if name in _PRODUCTS and facts.is_builtin:
        left, right = inputs[-2:]
        rows, columns = (size if gpu is None else padded(size) for size in (left.shape[-2], right.shape[-1]))
        flops: float = 2 * math.prod(left.shape[:-2]) * rows * left.shape[-1] * columns
        return (_with_tf32(Kernel(rates.PRODUCT, nbytes, flops, left.dtype), gpu),)
    if name.startswith("mkldnn_rnn_layer"):  # it stands for cuDNN's, and has a weight for the input and for the state
        flops = 2 * math.prod(args[0].shape[:2]) * (args[1].numel() + args[2].numel()) * (1 + ("backward" in name))
        return (_with_tf32(Kernel(rates.CONVOLUTION, nbytes, flops, dtype), gpu),)
    if name.startswith("_scaled_dot_product"):
        return (_attention(facts, args, kwargs, nbytes, gpu),)
    flops = (
        _grouped_flops(*args[:2]) if name == "_grouped_mm" else _compat.flops_of(facts.operator, args, kwargs, result)
    )
    if name == "convolution_backward":  # torch's formula overlooks groups. Each gradient costs what forward did
        flops = 2 * (args[1] if args[7] else args[0]).numel() * math.prod(args[2].shape[1:]) * sum(args[10][:2])
    touched = outputs if name in _READ_FEW_ROWS else inputs[1:] if name in _WRITE_FEW_ROWS else [*inputs, *outputs]
    elements = max((tensor.numel() for tensor in touched), default=0)
    kind = rates.CONTIGUOUS if gpu is None else _kind_of(facts, inputs, outputs, flops)
    return (_with_tf32(Kernel(kind, nbytes, flops, dtype, elements), gpu),)


def _with_tf32(kernel: Kernel, gpu: Gpu | None) -> Kernel:
    """Where torch's settings allow TF32, as they do for cuDNN by default, fp32 runs at half the rate of 16 bits."""
    backends: Any = torch.backends
    precision = (backends.cudnn.conv if kernel.kind is rates.CONVOLUTION else backends.cuda.matmul).fp32_precision
    if gpu is None or gpu.capability < _AMPERE or kernel.dtype is not torch.float32 or precision != "tf32":
        return kernel
    return kernel._replace(flops=2 * kernel.flops, dtype=torch.float16)


def triton_kernel(tensors: list[Tensor]) -> Kernel:
    """A kernel that torch does not see costs the bytes of its arguments."""
    return Kernel(rates.FUSED, sum(map(distinct_bytes, tensors)))


def distinct_bytes(tensor: Tensor) -> int:
    """The bytes of a tensor, with each element of an expanded one counted once."""
    return min(Form.of(tensor).nbytes, tensor.nbytes)


def _moved_bytes(facts: Facts, inputs: list[Tensor], outputs: list[Tensor]) -> int:
    if facts.name in _WRITE_FEW_ROWS:
        return 3 * sum(tensor.nbytes for tensor in inputs[1:])
    if facts.name in _READ_FEW_ROWS:  # of the largest argument
        inputs = sorted(inputs, key=distinct_bytes)[:-1]
    return sum(map(distinct_bytes, (*inputs[facts.ignores_first or facts.overwrites_first :], *outputs)))


def _grouped_flops(left: Tensor, right: Tensor) -> float:
    return 2 * left.numel() * right.shape[-1] / (len(left) if left.dim() > right.dim() else 1)


def _attention(facts: Facts, args: tuple, kwargs: dict[str, Any], nbytes: int, gpu: Gpu | None) -> Kernel:
    is_backward = "backward" in facts.name
    query, key, value = args[is_backward : is_backward + 3]
    queries, keys = (padded(tensor.shape[-2], 1 if gpu is None else _ATTENTION_TILE) for tensor in (query, key))
    if facts.argument("is_causal", args, kwargs):  # tiles above the diagonal are skipped
        keys = (keys + min(keys, _ATTENTION_TILE)) // 2
    keys += 0 if gpu is None else _ATTENTION_TILE  # each tile of queries also fills and drains its pipeline
    scores = math.prod(query.shape[:-2]) * queries * keys * (rates.ATTENTION_BACKWARD_PER_FORWARD if is_backward else 1)
    # Flash attention is written for Ampere, and the memory-efficient kernel for still older cards.
    is_current = "cudnn" in facts.name or ("flash" in facts.name and gpu is not None and gpu.capability < _HOPPER)
    kind = rates.ATTENTION if is_current else rates.OLDER_ATTENTION
    return Kernel(kind, nbytes, 2 * scores * (key.shape[-1] + value.shape[-1]), query.dtype, scores)


def _kind_of(facts: Facts, inputs: list[Tensor], outputs: list[Tensor], flops: float) -> Kind:
    name = facts.name
    if facts.kind == "convolution":
        return rates.CONVOLUTION
    if flops:
        return rates.PRODUCT
    if not facts.is_builtin:
        return rates.FUSED
    if "batch_norm" in name and inputs[0].dtype is torch.bfloat16:  # cuDNN's kernel takes the other dtypes
        return rates.BATCH_NORM
    if "softmax" in name or ("_norm" in name and "vector_norm" not in name):
        return rates.NORMALISATION
    if "_pool" in name or "upsample" in name:
        return rates.WINDOWED
    if not outputs or name in _READ_FEW_ROWS or name in _WRITE_FEW_ROWS or name == "native_dropout":
        return rates.REDUCTION
    first, operands = outputs[0], inputs[facts.ignores_first :]
    if any(tensor.numel() > first.numel() for tensor in operands):
        return rates.REDUCTION
    # Of the casts, only the one from fp32 to 16 bits has a kernel of its own.
    dtypes = first.dtype, torch.bool, torch.float32 if name in ("_to_copy", "copy_") else None
    operands = [tensor for tensor in operands if tensor.dim()]
    if any(tensor.dtype not in dtypes for tensor in operands) and first.dtype is not torch.bool:
        return rates.CASTING
    is_alike = all(tensor.shape == first.shape and _steps(tensor) == _steps(first) for tensor in operands)
    return rates.CONTIGUOUS if is_alike and Form.of(first).nbytes == first.nbytes else rates.STRIDED


def _steps(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1]
