"""Trial steps under DDP and FSDP, which keep gradients and a step's progress in places of their own."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ckptwrap._compat.parallel import is_fairscale_fsdp, is_fsdp2, is_fsdp_wrapper, is_sharding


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
    """Empty the places outside `parameters()` where FSDP accumulates gradients, and have backward reduce."""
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
    """Run FSDP's lazy set-up now. It casts the buffers once and never again, which a trial must not undo."""
    for root in _parallel_roots(model):
        if is_fairscale_fsdp(type(root)):
            root._lazy_init()
        elif is_fsdp_wrapper(type(root)):
            root.check_is_root()


@contextmanager
def parallel_trial(model: nn.Module) -> Iterator[None]:
    """Surround a step so that DDP does not remember it, and so that DDP and FSDP recover if it fails."""
    roots = _parallel_roots(model)
    with ExitStack() as stack:
        for root in roots:
            if isinstance(root, nn.parallel.DistributedDataParallel):
                # A reduction would overwrite the buckets. A static graph cannot start without a reduction.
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
