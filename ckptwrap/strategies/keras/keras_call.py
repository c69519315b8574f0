"""One checkpointed Keras call, on either back end.

Keras keeps dropout seeds and moving statistics in variables, and `training` in a global context. Forward runs in a
scope that notes each variable read and holds back each write. So the values on entry are still there afterwards, to
be set aside for the replay, and only then are the writes made. The replay runs in a scope that is thrown away.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras

from ckptwrap import contexts
from ckptwrap.errors import CheckpointError
from ckptwrap.strategies.keras import private


def is_active() -> bool:
    """Whether a call is to be checkpointed now: in training, and outside Keras's symbolic and stateless scopes.

    A stateless scope of the user's supplies its own weights, and ours means that a checkpointed call is under way.
    """
    if contexts.is_disabled() or private.in_stateless_scope() or private.in_symbolic_scope():
        return False
    return private.is_training()


class _Scope(keras.StatelessScope):
    """A Keras scope that notes each variable that is read, and holds back each write."""

    def __init__(self, values: dict[int, Any]) -> None:
        super().__init__(collect_losses=True, initialize_variables=False)
        self.state_mapping = dict(values)
        self.read: dict[int, Any] = {}
        self.written: dict[int, Any] = {}

    def get_current_value(self, variable: Any) -> Any:
        self.read[id(variable)] = variable
        return super().get_current_value(variable)

    def add_update(self, update: tuple[Any, Any]) -> None:
        variable, value = update
        self.written[id(variable)] = variable
        super().add_update((variable, keras.ops.stop_gradient(value)))  # as a real assignment does


class KerasCall:
    """One checkpointed call of some Keras layers.

    `function` maps tensors to a list of tensors. `forward` and `replay` append the losses that it adds.
    """

    def __init__(self, name: str, layers: list, function: Callable[[list], list], inputs: list) -> None:
        self.name, self.layers, self._function = name, layers, function
        self._masks = [private.get_keras_mask(tensor) for tensor in inputs]
        self._ambient = private.read_ambient()
        self._attributes = [dict(vars(layer)) for layer in layers]
        self.read: list = []
        self.writes: dict[int, tuple[Any, Any]] = {}
        self._loss_owners: list = []

    def forward(self, inputs: list) -> list:
        with _Scope({}) as scope:
            outputs = self._function(inputs)
        for variable in scope.written.values():
            if variable.trainable:
                raise self.refusal(f"assigns to the trainable weight '{variable.path}'")
        self.read = list(scope.read.values())
        for variable in self.read:
            if variable.trainable and private.stored_value(variable) is None:
                raise self.refusal(f"creates the weight '{variable.path}'")
        self.writes = {key: (variable, scope.state_mapping[key]) for key, variable in scope.written.items()}
        for loss in scope.losses:
            self._loss_owners.append(
                next((one for one in self.layers if private.added_loss(one, loss)), self.layers[0])
            )
        return [*outputs, *scope.losses]

    def stored_values(self) -> list:
        """What the variables in `read` hold. Call it between `forward` and `finish`."""
        private.initialize_all_variables()  # Keras makes its global generator on first use
        return [private.stored_value(variable) for variable in self.read]

    def finish(self, results: list) -> list:
        """Carry out what forward has held back, and return its outputs."""
        for variable, value in self.writes.values():
            variable.assign(value)
        self.writes = {}
        count = len(results) - len(self._loss_owners)
        for layer, loss in zip(self._loss_owners, results[count:]):
            layer.add_loss(loss)
        return results[:count]

    def replay(self, inputs: list, values: dict[int, Any]) -> list:
        """Run the function again as forward ran it. `values` has what each variable held on entry, by its id."""
        for tensor, mask in zip(inputs, self._masks):
            private.set_keras_mask(tensor, mask)
        with ExitStack() as stack:
            for layer, attributes in zip(self.layers, self._attributes):
                stack.callback(_set_attributes, layer, dict(vars(layer)))
                _set_attributes(layer, attributes)
            with private.ambient(self._ambient), _Scope(values) as scope:
                return [*self._function(inputs), *scope.losses]

    def refusal(self, cause: str) -> CheckpointError:
        return CheckpointError(
            f"{self.name} {cause}, which a replay cannot reproduce. Leave it out with checkpoint_layers."
        )


def _set_attributes(layer: Any, attributes: dict[str, Any]) -> None:
    vars(layer).clear()
    vars(layer).update(attributes)
