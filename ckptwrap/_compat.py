"""Every private or version-dependent call into torch, fairscale, transformers and the interpreter."""

import copy
import copyreg
import ctypes
import functools
import math
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]

_C: Any = torch._C

# Tensors


def version(tensor: Tensor) -> int:
    """The count of in-place changes. Inference tensors have none, and cannot change outside inference mode."""
    try:
        return tensor._version
    except RuntimeError:
        return 0


def base(tensor: Tensor) -> Tensor:
    viewed = tensor._base
    return tensor if viewed is None else viewed


def inner_tensors(tensor: Any) -> list[Tensor]:
    """The tensors that a wrapper subclass, such as a DTensor, is made of, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, Tensor) for inner in inner_tensors(part)]


no_dispatch_modes = _C._DisableTorchDispatch
no_function_modes = _C.DisableTorchFunction
no_autocast = _C._DisableAutocast

# Autograd

backward_id = _C._current_graph_task_id  # -1 outside backward
backward_retains_graph = _C._autograd._get_current_graph_task_keep_graph
current_node = _C._current_autograd_node


def node_unpacks_once() -> bool:
    """Whether backward is in one of torch's own nodes. A custom Function may ask for its saved tensors again."""
    node = current_node()
    if node is None or isinstance(node, torch.autograd.function.BackwardCFunction):
        return False
    return "CppNode" not in (name := node.name()) and "CopySlices" not in name


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks_active() -> bool:
    return _C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def without_post_accumulate_hooks(leaf: Tensor) -> Iterator[None]:
    """An optimizer that runs in backward lives in these hooks."""
    hooks = leaf._post_accumulate_grad_hooks or {}
    earlier = dict(hooks)
    hooks.clear()
    try:
        yield
    finally:
        hooks.update(earlier)


def in_transform() -> bool:
    """Whether `torch.func`, forward-mode AD or a tracer is running, none of which can follow a replay."""
    return (
        _C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
        or not _C._autograd._saved_tensors_hooks_is_enabled()
        or _C._is_tracing()
    )


def is_exporting() -> bool:
    """While torch 2.11 compiles, its public function says yes whether or not this is an export."""
    return torch.compiler._is_exporting_flag


# Unlike `torch.compiler.disable`, this does not import the compiler until the first call.
never_compiled: Any = torch._disable_dynamo

# Modules

PARAMETER_TABLE = "_parameters"
MODULE_TABLES = (PARAMETER_TABLE, "_buffers", "_modules")
HOOK_TABLES = tuple(name for name in vars(nn.Module()) if "hooks" in name and "state_dict" not in name)
MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}


@functools.lru_cache(maxsize=1024)
def _class_runs_apart(cls: type) -> bool:
    compiled = _derives_from(cls, "torch._dynamo.eval_frame", "OptimizedModule")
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

# Operators


class DispatchMode(TorchDispatchMode):
    """A mode under which compiled code stays compiled, so that it gives the same bits as without the mode."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # it doubles the cost per operator; regions already run under `never_compiled`


def schema(func: Any) -> Any:
    """None for a higher-order operator."""
    return getattr(func, "_schema", None)


# The engine's hot path, and what it reads of modules and memory

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

compiler_callback = _C._dynamo.eval_frame.get_eval_frame_callback  # None unless `torch.compile` is watching frames
set_grad_enabled = _C._set_grad_enabled
push_saved_tensor_hooks = _C._autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = _C._autograd._pop_saved_tensors_default_hooks
_PYTHON_KEY = _C.DispatchKey.Python
fastpath_enabled = functools.partial(getattr, torch.backends.mha, "_is_fastpath_enabled")
module_tables = operator.itemgetter(*MODULE_TABLES)
hook_tables = operator.itemgetter(*HOOK_TABLES)


def reroutes_operators() -> bool:
    """Whether autocast or a function mode, such as a default device, is on."""
    return _C._is_any_autocast_enabled() or _C._len_torch_function_stack()


def version_and_base(tensor: Tensor) -> tuple[int, Tensor]:
    """For a tensor that autograd is saving, which is never an inference tensor."""
    base = tensor._base
    return tensor._version, tensor if base is None else base


def untraced(function: FunctionT) -> FunctionT:
    """Keep `torch.compile` out of a hook, and of the functions defined in it, at no cost per call.

    Hooks also fire inside compiled submodules, where a traced one would read tensor versions wrongly.
    """
    frames = _C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for code in (function.__code__, *function.__code__.co_consts):
        if isinstance(code, types.CodeType):
            frames.set_code_exec_strategy(code, skip)
    return function


def direct_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its preparations for `torch.func`, under which no region runs."""
    return super(torch.autograd.Function, function).apply


def direct_call(func: Any) -> Callable[..., Any]:
    """An operator without its Python wrapper."""
    return func._op if type(func) is torch._ops.OpOverload else func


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


def is_lent_out(tensor: Tensor) -> bool:
    """Whether NumPy or a buffer shares its memory, and can write it unseen."""
    return not tensor.untyped_storage().resizable()


@functools.cache
def _window_maker(nbytes: int) -> Callable[[int], Any]:
    return (ctypes.c_char * nbytes).from_address


def window_on(tensor: Tensor) -> Any:
    """The bytes of a contiguous CPU tensor, without an operator or a copy. Valid while the tensor lives."""
    return _window_maker(tensor.nbytes)(tensor.data_ptr())


# Ambient settings

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _flag(getter: str, setter: str) -> Setting:
    return getattr(_C, getter), getattr(_C, setter)


def _cublas_reduction(kind: str) -> Setting:
    read, write = (getattr(_C, f"_{verb}_cublas_allow_{kind}_reduced_precision_reduction") for verb in ("get", "set"))
    return read, lambda value: write(*value) if isinstance(value, tuple) else write(value)


def _precision(backend: str, operation: str) -> Setting:
    return (
        functools.partial(_C._get_fp32_precision_getter, backend, operation),
        functools.partial(_C._set_fp32_precision_setter, backend, operation),
    )


ONEDNN_ENABLED = _flag("_get_mkldnn_enabled", "_set_mkldnn_enabled")


def kernel_settings() -> list[Setting]:
    """Reader and writer of each other switch that decides which bits an operator returns."""
    settings = [
        (
            _C._get_deterministic_algorithms,
            lambda on: _C._set_deterministic_algorithms(on, warn_only=_C._get_deterministic_algorithms_warn_only()),
        ),
        _precision("mkldnn", "matmul"),
        _precision("mkldnn", "conv"),
    ]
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


def routing_settings() -> list[Setting]:
    """Reader and writer of each switch that decides which operators a forward calls."""
    kernels = ("flash", "math", "mem_efficient", "cudnn", "overrideable")
    return [
        *(_flag(f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}") for kernel in kernels),
        _flag("_get_sdp_priority_order", "_set_sdp_priority_order"),
        _flag("_get_math_sdp_allow_fp16_bf16_reduction", "_set_math_sdp_allow_fp16_bf16_reduction"),
        (_read_interceptors, _write_interceptors),
    ]


# Global random generators. Asking one for its state costs more than all the rest of a small region, so the
# memory that holds the state is compared first.


def _window(instance: object, cls: type) -> Any:
    size = cls.__basicsize__ - object.__basicsize__
    return (ctypes.c_char * size).from_address(id(instance) + object.__basicsize__)


_PYTHON: Any = random._inst
_PYTHON_MEMORY = _window(_PYTHON, random.Random.__mro__[1])
_NUMPY: Any = np.random.mtrand._rand
_NUMPY_MEMORY = _window(_NUMPY, type(_NUMPY))
_NUMPY_BITS = _NUMPY._bit_generator
_MERSENNE_MEMORY = (
    (ctypes.c_char * (624 * 4 + 4)).from_address(_NUMPY_BITS.ctypes.state_address)
    if type(_NUMPY_BITS) is np.random.MT19937
    else None
)


def interpreter_fingerprint(known: tuple | None) -> tuple:
    """`known` itself, if Python's and NumPy's global generators have not moved since it was taken."""
    if _MERSENNE_MEMORY is None or _NUMPY._bit_generator is not _NUMPY_BITS:
        return b"", b"", b"", object()  # equal to nothing
    if (
        known is not None
        and known[3] is _PYTHON.gauss_next
        and known[0].startswith(_PYTHON_MEMORY)  # compares without a copy
        and known[1].startswith(_NUMPY_MEMORY)
        and known[2].startswith(_MERSENNE_MEMORY)
    ):
        return known
    return _PYTHON_MEMORY.raw, _NUMPY_MEMORY.raw, _MERSENNE_MEMORY.raw, _PYTHON.gauss_next


# Data parallelism. A package that is not imported yet cannot have made a module.


def _derives_from(cls: type, package: str, name: str) -> bool:
    parent = getattr(sys.modules.get(package), name, None)
    return parent is not None and issubclass(cls, parent)


def is_fsdp2(cls: type) -> bool:
    return _derives_from(cls, "torch.distributed.fsdp", "FSDPModule")


def is_fairscale_fsdp(cls: type) -> bool:
    return _derives_from(cls, "fairscale.nn.data_parallel", "FullyShardedDataParallel")


def is_fsdp_wrapper(cls: type) -> bool:
    return _derives_from(cls, "torch.distributed.fsdp", "FullyShardedDataParallel") or is_fairscale_fsdp(cls)


def is_sharding(cls: type) -> bool:
    return is_fsdp2(cls) or is_fsdp_wrapper(cls)


def inside_fsdp_wrapper(module: nn.Module) -> nn.Module:
    """The user's module in an FSDP wrapper, or `module` itself."""
    while is_fsdp_wrapper(type(module)):
        # fairscale's has a flattening wrapper in between.
        module = module.module.module if is_fairscale_fsdp(type(module)) else module.module  # type: ignore[assignment, union-attr]
    return module


def is_moved_by_fsdp(attributes: dict | None) -> bool:
    """Whether a parameter with these attributes is one whose `.data` fairscale points at its shard after forward."""
    return attributes is not None and "_fp32_shard" in attributes


def _put_gradient_back(leaf: Tensor, grad: Tensor | None) -> None:
    if grad is None or (grad.shape, grad.dtype, grad.device) == (leaf.shape, leaf.dtype, leaf.device):
        leaf.grad = grad
        return
    # Under `no_sync` FSDP leaves a whole gradient on a shard, which assignment would refuse.
    data, grad.data = grad.data, leaf.new_zeros(()).expand(leaf.shape)
    try:
        leaf.grad = grad
    finally:
        grad.data = data


def set_gradient_aside(leaf: Tensor, stack: ExitStack) -> None:
    stack.callback(_put_gradient_back, leaf, leaf.grad)
    leaf.grad = None


def _replace(stack: ExitStack, owner: Any, **values: Any) -> None:
    for name, value in values.items():
        stack.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)


def _set_reduced_shard_aside(flat: Any, stack: ExitStack) -> None:
    if hasattr(flat, "_saved_grad_shard"):
        stack.callback(setattr, flat, "_saved_grad_shard", vars(flat).pop("_saved_grad_shard"))
    stack.callback(vars(flat).pop, "_saved_grad_shard", None)
    if (offloaded := vars(flat).get("_cpu_grad")) is not None:  # every backward writes to this one buffer
        stack.callback(offloaded.copy_, offloaded.clone())


@contextmanager
def fsdp_gradients_set_aside(model: nn.Module) -> Iterator[None]:
    """FSDP accumulates in places that `parameters()` does not list. Empty them, and have backward reduce."""
    module: Any
    with ExitStack() as stack:
        for module in model.modules():
            cls: type = type(module)
            if is_fsdp2(cls):
                state = module._get_fsdp_state()
                groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
                for group in groups:
                    _replace(stack, group, reduce_grads=True, all_reduce_grads=True, _partial_reduce_output=None)
                    for weight in group.fsdp_params:
                        _replace(stack, weight, unsharded_accumulated_grad=None)
                        set_gradient_aside(weight.sharded_param, stack)
                        if hasattr(weight, "_unsharded_param"):
                            set_gradient_aside(weight._unsharded_param, stack)
            elif is_fairscale_fsdp(cls):
                _replace(stack, module, _require_backward_grad_sync=True)
                for weight in module.params:
                    _set_reduced_shard_aside(weight, stack)
            elif is_fsdp_wrapper(cls):
                _replace(stack, module, _sync_gradients=True)
                if module._handle is not None:
                    flat = module._handle.flat_param
                    set_gradient_aside(flat, stack)
                    _set_reduced_shard_aside(flat, stack)
                    if flat._is_grad_none_mask is not None:
                        _replace(stack, flat, _is_grad_none_mask=list(flat._is_grad_none_mask))
        yield


def _parallel_roots(module: nn.Module) -> list[Any]:
    if is_sharding(type(module)) or isinstance(module, nn.parallel.DistributedDataParallel):
        return [module]
    return [root for child in module.children() for root in _parallel_roots(child)]


def start_fsdp(model: nn.Module) -> None:
    """FSDP wrappers cast the buffers in their first forward and never again, so that must not be rolled back."""
    for root in _parallel_roots(model):
        if is_fairscale_fsdp(type(root)):
            root._lazy_init()
        elif is_fsdp_wrapper(type(root)):
            root.check_is_root()


@contextmanager
def parallel_trial(model: nn.Module) -> Iterator[None]:
    """A step that DDP does not remember, and from whose failure DDP and FSDP recover."""
    roots = _parallel_roots(model)
    with ExitStack() as stack:
        for root in roots:
            if isinstance(root, nn.parallel.DistributedDataParallel):
                # A reduction would overwrite the buckets. A static graph cannot start without one.
                _replace(stack, root, require_backward_grad_sync=root.static_graph)
                _replace(stack, root, require_forward_param_sync=root.require_forward_param_sync)
        try:
            yield
        except Exception:
            for root in roots:
                _abandon_step(root)
            raise


def _abandon_step(root: Any) -> None:
    cls: type = type(root)
    if is_fsdp2(cls):
        if root._get_fsdp_state()._is_root:
            _abandon_fsdp2_step(root)
    elif is_fairscale_fsdp(cls):
        if root._is_root:
            _abandon_fairscale_step(root)
    elif is_fsdp_wrapper(cls):
        if root._is_root and root._post_backward_callback_queued:
            sys.modules["torch.distributed.fsdp._runtime_utils"]._post_backward_final_callback(root, root)
    elif root.static_graph:
        root.reducer._reset_state()


def _abandon_fsdp2_step(root: Any) -> None:
    if hasattr(root, "reset_iter_state"):  # torch 2.11 lacks it
        root.reset_iter_state()
        return
    state = root._get_fsdp_state()
    for group in filter(None, (unit._fsdp_param_group for unit in state._state_ctx.all_states)):
        for weight in group.fsdp_params:  # with no gradient left, ending the step needs no collective
            weight.unsharded_accumulated_grad = None
            if hasattr(weight, "_unsharded_param"):
                weight._unsharded_param.grad = None
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None


def _abandon_fairscale_step(root: Any) -> None:
    if root._reducer is not None:
        if (stream := root._streams.get("post_backward")) is not None:
            with torch.cuda.stream(stream):
                root._reducer.flush()
            torch.cuda.current_stream().wait_stream(stream)
        root._reducer.teardown()
    root._post_backward_callback_queued = False
    root._output_pre_backward_hook_registered.clear()
    for unit in root.modules():
        if is_fairscale_fsdp(type(unit)) and unit._is_root is not None:
            unit._free_full_params()
            unit._use_fp32_param_shard()
            unit._pre_backward_hook_has_run, unit.training_state = False, type(unit.training_state).IDLE


def bucket_views(model: nn.Module) -> list[Tensor]:
    """The gradients that a trial overwrites even when they are set aside, since they live in DDP's buckets."""
    replicas = (root for root in _parallel_roots(model) if isinstance(root, nn.parallel.DistributedDataParallel))
    reducing = (root for root in replicas if root.static_graph and root.gradient_as_bucket_view)
    return [weight.grad for root in reducing for weight in root.parameters() if weight.grad is not None]


@contextmanager
def fairscale_replay(fsdp: Any) -> Iterator[None]:
    """fairscale's `FSDP.forward` resets its state machine, so a replay only gathers the weights and goes inside."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        from fairscale.nn.data_parallel.fully_sharded_data_parallel import cast_floats_to_right_precision as cast

        if fsdp._is_root and fsdp.mixed_precision:
            args, kwargs = cast(True, True, *args, **kwargs)
        if fsdp.force_input_to_fp32 and not fsdp.mixed_precision:
            args, kwargs = cast(False, False, *args, **kwargs)
        fsdp._rebuild_full_params()
        return fsdp._fsdp_wrapped_module(*args, **kwargs)

    earlier = vars(fsdp).get("forward")
    vars(fsdp)["forward"] = forward
    try:
        yield
    finally:
        del vars(fsdp)["forward"]
        if earlier is not None:
            vars(fsdp)["forward"] = earlier


# Tensor subclasses


def negated_view(tensor: Tensor) -> Tensor:
    return torch._neg_view(tensor)


def is_wrapper_subclass(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__") and hasattr(tensor, "__tensor_unflatten__")


def flatten_subclass(tensor: Any) -> tuple[dict[str, Any], Callable[[dict[str, Any]], Tensor]]:
    """The parts of a wrapper subclass, and a function that puts them together without holding `tensor`."""
    names, context = tensor.__tensor_flatten__()
    unflatten, shape, strides = type(tensor).__tensor_unflatten__, tensor.shape, tensor.stride()
    return {name: getattr(tensor, name) for name in names}, lambda parts: unflatten(parts, context, shape, strides)


def after_collective(tensor: Any) -> Tensor:
    """The finished result of an asynchronous collective. Any other tensor is returned as it is."""
    return tensor.trigger_wait() if type(tensor).__name__ == "AsyncCollectiveTensor" else tensor


def storageless(cls: type, like: Tensor, device: torch.device) -> Any:
    """An instance of the tensor subclass `cls` with the layout and dtype of `like`, and no memory."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device)


def without_subclass_functions() -> AbstractContextManager:
    return torch._C.DisableTorchFunctionSubclass()


def has_output_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)


# torch.fx


def fake_tensor_mode(**options: Any) -> Any:
    from torch._subclasses.fake_tensor import FakeTensorMode

    return FakeTensorMode(**options)


def copy_calling_convention(source: fx.Graph, target: fx.Graph) -> None:
    """A graph traced with nested arguments flattens them in its generated code."""
    target.set_codegen(copy.deepcopy(source._codegen))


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


def take_allocator_stats(device: torch.device) -> dict[str, Any]:
    """An accelerator's figures, whose peaks then start anew. The public function is slow: it sorts them."""
    index = torch.accelerator.current_device_index() if device.index is None else device.index
    if not _C._accelerator_isAllocatorInitialized():
        torch.empty(1, device=device)
    stats = _C._accelerator_getDeviceStats(index)
    _C._accelerator_resetPeakStats(index)
    return stats


def tensors_on(storage: torch.UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def is_replica(module: nn.Module) -> bool:
    return bool(getattr(module, "_is_replica", False))


def active_ddp() -> nn.Module | None:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def data_parallel_group(module: nn.Module) -> Any:
    """The widest process group that this module's wrapper spans, or None if it is no data-parallel wrapper."""
    if is_fsdp2(type(module)):
        meshes = [weight.device_mesh for weight in module.parameters() if hasattr(weight, "device_mesh")]
        mesh = max(meshes, key=lambda mesh: mesh.size(), default=None)
        return None if mesh is None else mesh.get_group(mesh.ndim - 1)
    if isinstance(module, nn.parallel.DistributedDataParallel) or is_fsdp_wrapper(type(module)):
        return module.process_group
    return None


def flops_of(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    from torch.utils import flop_counter

    packet = getattr(func, "overloadpacket", None)
    name = getattr(packet, "__name__", "")
    if name.startswith("_scaled_dot_product") and "backward" not in name and not args[0].is_nested:
        query, key, value = args[:3]  # torch has no formula for the CPU's, and 2.11 refuses grouped heads
        return int(2 * math.prod(query.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1]))
    formula = flop_counter.flop_registry.get(packet)
    try:
        return 0 if formula is None else int(formula(*args, **kwargs, out_val=result))
    except (AssertionError, RuntimeError, TypeError, ValueError):  # shapes that the formula does not foresee
        return 0


below_autograd = _C._AutoDispatchBelowADInplaceOrView


def inside_wrappers(module: Any) -> nn.Module:
    """The user's module in DDP, FSDP or torch.compile's wrapper, or `module` itself."""
    while True:
        if isinstance(module, nn.parallel.DistributedDataParallel):
            module = module.module
        elif is_fsdp_wrapper(type(module)):
            module = inside_fsdp_wrapper(module)
        elif _derives_from(type(module), "torch._dynamo.eval_frame", "OptimizedModule"):
            module = module._orig_mod
        else:
            return module
