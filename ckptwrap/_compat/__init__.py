"""Every private or version-dependent call into torch, fairscale, transformers and the interpreter, by topic."""

from torch.utils._pytree import tree_leaves, tree_map_only

from ckptwrap._compat.allocator import (
    finish_allocation_log,
    mark_allocation_log,
    profiler_is_running,
    start_allocation_log,
    take_allocator_stats,
)
from ckptwrap._compat.autograd import (
    after_backward,
    backward_id,
    backward_retains_graph,
    current_node,
    direct_apply,
    in_transform,
    node_unpacks_once,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    saved_tensor_hooks_active,
    set_grad_enabled,
    without_post_accumulate_hooks,
)
from ckptwrap._compat.compiler import (
    compiler_callback,
    copy_calling_convention,
    fake_tensor_mode,
    is_exporting,
    never_compiled,
    untraced,
)
from ckptwrap._compat.dispatch import (
    DispatchMode,
    below_autograd,
    direct_call,
    flops_of,
    no_autocast,
    no_dispatch_modes,
    no_function_modes,
    reroutes_operators,
    schema,
    without_subclass_functions,
)
from ckptwrap._compat.generators import interpreter_fingerprint
from ckptwrap._compat.modules import (
    HOOK_TABLES,
    MODULE_INTERNALS,
    MODULE_TABLES,
    PARAMETER_TABLE,
    calling_module,
    checkpoints_in_call,
    current_frame,
    has_output_hooks,
    hook_tables,
    module_tables,
    parametrization_cache,
    recordable_children,
    slot_names,
    swap_parametrization_cache,
)
from ckptwrap._compat.parallel import (
    active_ddp,
    data_parallel_group,
    fairscale_replay,
    inside_fsdp_wrapper,
    inside_wrappers,
    is_fairscale_fsdp,
    is_fsdp2,
    is_fsdp_wrapper,
    is_moved_by_fsdp,
    is_replica,
    is_sharding,
)
from ckptwrap._compat.parallel_trials import (
    bucket_views,
    fsdp_gradients_set_aside,
    parallel_trial,
    set_gradient_aside,
    start_fsdp,
)
from ckptwrap._compat.settings import ONEDNN_ENABLED, Setting, fastpath_enabled, kernel_settings, routing_settings
from ckptwrap._compat.tensors import (
    after_collective,
    base,
    flatten_subclass,
    inner_tensors,
    is_lent_out,
    is_wrapper_subclass,
    negated_view,
    storageless,
    tensors_on,
    version,
    version_and_base,
    window_on,
)
