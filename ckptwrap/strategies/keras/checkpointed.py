"""Runs a function of Keras tensors as one checkpointed call, on the back end that Keras uses."""

from collections.abc import Callable
from typing import Any

import keras

from ckptwrap.strategies.keras.keras_call import KerasCall


def checkpointed(name: str, layers: list, function: Callable[[Any], Any], argument: Any) -> Any:
    """Return `function(argument)`, and replay it in backward. The argument and the result may be nested structures."""
    inputs, put_inputs = _tensors_in(argument)
    put_outputs: list[Callable[[list], Any]] = []

    def flat(tensors: list) -> list:
        outputs, put = _tensors_in(function(put_inputs(tensors)))
        put_outputs.append(put)
        return outputs

    if keras.backend.backend() == "torch":
        from ckptwrap.strategies.keras.on_torch import run
    else:
        from ckptwrap.strategies.keras.on_tensorflow import run
    call = KerasCall(name, layers, flat, inputs)
    outputs = call.finish(run(call, inputs))
    return put_outputs[0](outputs)


def _tensors_in(nest: Any) -> tuple[list, Callable[[list], Any]]:
    """The tensors in `nest`, and a function that rebuilds `nest` around other tensors without holding the old ones."""
    leaves, hole = keras.tree.flatten(nest), object()
    hollow = keras.tree.map_structure(lambda leaf: hole if _is_tensor(leaf) else leaf, nest)

    def put(tensors: list) -> Any:
        remaining = iter(tensors)
        filled = [next(remaining) if leaf is hole else leaf for leaf in keras.tree.flatten(hollow)]
        return keras.tree.pack_sequence_as(hollow, filled)

    return [leaf for leaf in leaves if _is_tensor(leaf)], put


def _is_tensor(value: Any) -> bool:
    return keras.ops.is_tensor(value) and not isinstance(value, keras.Variable)
