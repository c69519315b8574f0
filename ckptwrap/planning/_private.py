from typing import Any

import torch
from torch import nn

_C: Any = torch._C

# The CPU allocator's events. The older profiler is per thread, so it can run beside one of the user's.

profiler_is_running = torch.autograd._profiler_enabled
_MARK = "ckptwrap mark"


def start_allocation_log() -> None:
    profiler = _C._profiler
    config = profiler.ProfilerConfig(
        profiler.ProfilerState.CPU, False, True, False, False, False, profiler._ExperimentalConfig()
    )
    _C._autograd._enable_profiler_legacy(config)
    _C._autograd._enable_record_function(False)  # operators would make nine tenths of the events


def mark_allocation_log() -> None:
    autograd = _C._autograd
    autograd._enable_record_function(True)
    autograd._record_function_with_args_exit(autograd._record_function_with_args_enter(_MARK))
    autograd._enable_record_function(False)


def finish_allocation_log() -> list[int | None]:
    """Bytes allocated (positive) or freed (negative) in order, with None for each mark."""
    _C._autograd._enable_record_function(True)
    threads = _C._autograd._disable_profiler_legacy()
    own = next(events for events in threads if any(event.name() == "__start_profile" for event in events))
    return [
        event.cpu_memory_usage() if kind == "memory_alloc" else None
        for event in own
        if (kind := event.kind()) == "memory_alloc" or (kind == "push" and event.name() == _MARK)
    ]


def has_other_holders(storage: torch.UntypedStorage) -> bool:
    """Whether any tensor uses this storage."""
    return bool(_C._storage_Use_Count(storage._cdata) > 1)


def active_ddp() -> nn.Module | None:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def data_parallel_group(module: nn.Module) -> Any:
    """The widest process group that this module's wrapper spans, or None if it is no data-parallel wrapper."""
    from ckptwrap._compat import is_fsdp2, is_fsdp_wrapper

    if is_fsdp2(type(module)):
        meshes = [weight.device_mesh for weight in module.parameters() if hasattr(weight, "device_mesh")]
        mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
        return None if mesh is None else mesh.get_group(mesh.ndim - 1)
    if isinstance(module, nn.parallel.DistributedDataParallel) or is_fsdp_wrapper(type(module)):
        return module.process_group
    return None


def flops_of(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    from torch.utils import flop_counter

    packet = getattr(operator, "overloadpacket", None)
    if packet is torch.ops.aten._scaled_dot_product_flash_attention_for_cpu:  # torch has no formula for it
        return int(flop_counter.sdpa_flop_count(*(tensor.shape for tensor in args[:3])))
    formula = flop_counter.flop_registry.get(packet)
    return 0 if formula is None else int(formula(*args, **kwargs, out_val=result))


below_autograd = _C._AutoDispatchBelowADInplaceOrView


def inside_wrappers(module: Any) -> nn.Module:
    """The user's module in DDP, FSDP or torch.compile's wrapper, or `module` itself."""
    from ckptwrap._compat import _derives_from, inside_fsdp_wrapper, is_fsdp_wrapper

    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module = module.module
        elif is_fsdp_wrapper(type(module)):
            module = inside_fsdp_wrapper(module)
        elif _derives_from(type(module), "torch._dynamo.eval_frame", "OptimizedModule"):
            module = module._orig_mod
        else:
            return module
