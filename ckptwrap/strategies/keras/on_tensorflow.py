"""A Keras call on TensorFlow: a forward that no tape records, and a custom gradient that replays it.

`tf.recompute_grad` would replay against the variables as they are by then, and give zeros for unused weights.
"""

import re
from typing import Any

import tensorflow as tf

from ckptwrap.snapshot import generators
from ckptwrap.strategies.keras import private
from ckptwrap.strategies.keras.keras_call import KerasCall

# Keras's own generators and variables never get as far as these operations.
_UNREPEATABLE = re.compile(
    r"Random(Uniform|StandardNormal|Shuffle|Gamma|Poisson)|(Parameterized)?TruncatedNormal|Multinomial|Rng"
    r"|Assign(Add|Sub)?VariableOp|ResourceScatter"
)


def run(call: KerasCall, inputs: list) -> list:
    if not all(isinstance(tensor, tf.Tensor) for tensor in inputs):
        raise call.refusal("takes a sparse or ragged tensor")
    sources = generators.global_sources((), of_torch=False)
    states = generators.read_states(sources)
    results = _forward(call, inputs)
    # Reading a variable shares its memory until the next assignment.
    values = [tf.convert_to_tensor(value) for value in call.stored_values()]
    entry, count = [*inputs, *values], len(inputs)
    followed = [index for index, tensor in enumerate(entry) if _is_differentiable(tensor)]
    returned = [index for index, tensor in enumerate(results) if _is_differentiable(tensor)]

    def backward(*gradients: Any) -> list:
        arriving = {index: gradient for index, gradient in zip(returned, gradients) if gradient is not None}
        tensors = _after(list(arriving.values()), entry)
        watched = [tensors[index] for index in followed]
        earlier = generators.read_states(sources)
        try:
            generators.write_states(sources, states)
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(watched)
                again = call.replay(tensors[:count], dict(zip(map(id, call.read), tensors[count:])))
                targets = [tf.identity(again[index]) for index in arriving]  # one tensor may be returned twice
        finally:
            generators.write_states(sources, earlier)
        del again
        return tape.gradient(targets, watched, output_gradients=list(arriving.values()))

    if not (followed and returned):
        return results
    attach = tf.custom_gradient(lambda *_: ([results[index] for index in returned], backward))
    attached = dict(zip(returned, attach(*(entry[index] for index in followed))))
    for index, tensor in attached.items():
        private.set_keras_mask(tensor, private.get_keras_mask(results[index]))
    return [attached.get(index, tensor) for index, tensor in enumerate(results)]


def _forward(call: KerasCall, inputs: list) -> list:
    kinds: set[str] = set()
    made: set[int] = set()
    operands: list = []  # the tensors from outside that operations read

    def note(kind: str, read: Any, outputs: Any) -> None:
        kinds.add(kind)
        operands.extend(tensor for tensor in read if id(tensor) not in made)
        made.update(map(id, outputs or ()))

    with private.tf_unrecorded(note) as variables_read:
        results = call.forward(inputs)
        variables = variables_read()
    if found := sorted(filter(_UNREPEATABLE.match, kinds)):
        raise call.refusal(f"runs TensorFlow's stateful {found[0]} in place of keras.random or a Keras variable")
    if not all(isinstance(tensor, tf.Tensor) for tensor in results):
        raise call.refusal("returns a sparse or ragged tensor")
    known = {id(value) for value in (*inputs, *call.stored_values())}
    for variable in variables:
        if id(variable) not in known:
            raise call.refusal(f"reads '{variable.name}', a tf.Variable unknown to Keras")
    for tensor in (*operands, *results):
        if id(tensor) not in known and _is_differentiable(tensor) and private.tf_is_on_tape(tensor):
            raise call.refusal("reads a differentiable tensor that is not among its arguments")
    return results


def _is_differentiable(tensor: Any) -> bool:
    return isinstance(tensor, tf.Tensor) and (tensor.dtype.is_floating or tensor.dtype.is_complex)


def _after(gradients: list, tensors: list) -> list:
    """New tensors that exist only once `gradients` do. A graph would otherwise merge the replay with the forward."""
    if tf.executing_eagerly():
        return [tf.identity(tensor) for tensor in tensors]
    gradients = [tf.convert_to_tensor(gradient) for gradient in gradients]
    if (barred := private.tf_xla_barrier([*tensors, *gradients])) is not None:
        return barred[: len(tensors)]
    with tf.control_dependencies(gradients):
        return [tf.identity(tensor) for tensor in tensors]
