"""Every private Keras or TensorFlow name that the Keras front end needs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from keras.src.backend.common.variables import initialize_all_variables
from keras.src.utils.python_utils import is_default

__all__ = ["get_keras_mask", "in_stateless_scope", "in_symbolic_scope", "initialize_all_variables", "set_keras_mask"]

GRAPH_RUNNER = "_run_through_graph"
_AMBIENT = ("current_call_ctx", "autocast_scope", "torch_device")


def sublayers(layer: Any) -> list:
    found = layer._flatten_layers(include_self=False, recursive=False)
    return [part for part in found if not isinstance(part, keras.layers.InputLayer)]


def layers_within(layer: Any) -> list:
    """`layer` and all the layers inside it, or an empty list for an operation such as `keras.ops.add`."""
    return layer._flatten_layers() if isinstance(layer, keras.layers.Layer) else []


def is_unbuilt(layer: Any) -> bool:
    return not layer.built and not is_default(type(layer).build)


def uses_remat(layer: Any) -> bool:
    return bool(layer._remat_mode)


def graph_of(model: Any) -> Any:
    """The Functional model that runs `model`, or None if its `call` is the user's."""
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, keras.Function) else None


def nodes_of(graph: Any) -> list:
    """The nodes of a Functional model's graph, in the order in which Keras runs them."""
    by_depth = graph._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    return [node for node in nodes if node.operation and not node.is_input]


def pack_outputs(graph: Any, outputs: list) -> Any:
    return keras.tree.pack_sequence_as(graph._outputs_struct, outputs)


def stored_value(variable: Any) -> Any:
    """The tensor that a variable holds. Unlike `variable.value`, it is not cast to the compute type."""
    return variable._value


def added_loss(layer: Any, loss: Any) -> bool:
    """Whether `layer` added `loss` inside a stateless scope."""
    return id(loss) in layer._loss_ids


def is_training() -> bool:
    context = global_state.get_global_attribute("current_call_ctx")
    return context is not None and context.get_value("training") is True


def read_ambient() -> dict[str, Any]:
    return {name: copy.copy(global_state.get_global_attribute(name)) for name in _AMBIENT}


@contextmanager
def ambient(settings: dict[str, Any]) -> Iterator[None]:
    earlier = {name: global_state.get_global_attribute(name) for name in settings}
    for name, value in settings.items():
        global_state.set_global_attribute(name, copy.copy(value))
    try:
        yield
    finally:
        for name, value in earlier.items():
            global_state.set_global_attribute(name, value)


@contextmanager
def tf_unrecorded(on_operation: Callable[[str, Any, Any], None]) -> Iterator[Any]:
    """Hide operations from every tape, and report each one's type, inputs and outputs.

    Yields a function that lists the trainable variables read so far.
    """
    from tensorflow.python.eager import record
    from tensorflow.python.framework import op_callbacks

    def callback(kind: Any, inputs: Any, _attributes: Any, outputs: Any, *_: Any, **__: Any) -> None:
        on_operation(kind.decode() if isinstance(kind, bytes) else kind, inputs, outputs)

    op_callbacks.add_op_callback(callback)
    try:
        with record.stop_recording(), record.VariableWatcher() as watcher:
            yield watcher.watched_variables
    finally:
        op_callbacks.remove_op_callback(callback)


def tf_is_on_tape(tensor: Any) -> bool:
    from tensorflow.python.eager import record

    return record.should_record_backprop([tensor])


def tf_xla_barrier(tensors: list) -> list | None:
    """`tensors` behind a barrier that XLA does not optimise across, or None outside a function that XLA compiles."""
    import tensorflow as tf
    from tensorflow.compiler.tf2xla.python import xla
    from tensorflow.python.ops import control_flow_util

    if not control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
        return None
    return list(xla.optimization_barrier(*tensors))
