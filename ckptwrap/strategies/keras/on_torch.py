"""A Keras call on the torch back end: one region of the engine."""

from typing import Any

import keras
from torch import Tensor

from ckptwrap import _compat
from ckptwrap.engine import messages
from ckptwrap.snapshot import memory
from ckptwrap.strategies.keras import private
from ckptwrap.strategies.keras.keras_call import KerasCall
from ckptwrap.wrapper import checkpoint


def run(call: KerasCall, inputs: list) -> list:
    copies: dict[int, Tensor] = {}
    versions: list[tuple[Any, int]] = []
    has_run = False

    def region(_modules: list, *tensors: Tensor) -> list:
        nonlocal has_run
        if has_run:
            for variable, version in versions:
                if _compat.version(private.stored_value(variable)) != version:
                    raise messages.changed_before_backward(call.name, f"its weight '{variable.path}'")
            return call.replay(list(tensors), copies)
        has_run = True
        return call.forward(list(tensors))

    # The engine looks after the torch modules within. Keras layers are linked to their whole model.
    modules = [layer.module for layer in call.layers if isinstance(layer, keras.layers.TorchModuleWrapper)]
    results = checkpoint(region, modules, *inputs)
    for variable, value in zip(call.read, call.stored_values()):
        if id(variable) in call.writes or not (variable.trainable or memory.size_of(value) > memory.SMALL_BYTES):
            copies[id(variable)] = value.detach().clone().requires_grad_(value.requires_grad)
        else:
            versions.append((variable, _compat.version(value)))
    return results
