"""A Keras model, on its TensorFlow back end, as a stage."""

import importlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from vktrace import tree
from vktrace.core.errors import GraphError, ShapeError, UnsupportedError
from vktrace.core.tensor import type_of
from vktrace.stages._foreign import ForeignModel, LossGradient


def _to_numpy(x: Any) -> Any:
    if isinstance(x, dict):
        return {name: _to_numpy(each) for name, each in x.items()}
    if isinstance(x, list | tuple):
        raise ShapeError(f"A Keras stage must give one tensor or a dict, not a {type(x).__name__}.")
    return np.array(importlib.import_module("keras").ops.convert_to_numpy(x))


class KerasModel(ForeignModel):
    """A `keras.Model`, trained on the node's losses by this optimiser or the one it was compiled with."""

    backend = "Keras"
    refuses_missing = True

    def __init__(self, model: Any, optimizer: Any = None) -> None:
        self.model = model
        self.optimizer = getattr(model, "optimizer", None) if optimizer is None else optimizer

    def output_type(self, x: Any, target: np.ndarray | None) -> Any:
        try:
            # This also builds a model that has not seen an input yet.
            return tree.map(type_of, self.predict(tree.map(lambda each: np.zeros(each.shape, each.dtype), x)))
        except ValueError as error:
            raise ShapeError(f"Keras says: {error}") from error

    def predict(self, x: np.ndarray) -> np.ndarray:
        return _to_numpy(self.model(x, training=False))

    def train(
        self, x: np.ndarray, target: np.ndarray | None, gradient: LossGradient | None, seed: int
    ) -> np.ndarray:
        variables = self.model.trainable_variables
        if gradient is None or not variables:
            return self.predict(x)
        if self.optimizer is None:
            raise GraphError("It has a loss but no optimiser.", "give it a Keras one, or freeze it.")
        if (backend := importlib.import_module("keras").backend.backend()) != "tensorflow":
            raise UnsupportedError(f"Training needs Keras's TensorFlow back end, not {backend}.")
        tensorflow = importlib.import_module("tensorflow")
        with tensorflow.GradientTape() as tape:
            output = self.model(x, training=True)
            with tape.stop_recording():
                result = _to_numpy(output)
                pairs = zip(tree.leaves(output), tree.leaves(gradient(result)), strict=True)
                terms = [(y, tensorflow.cast(cotangent, y.dtype)) for y, cotangent in pairs]
            # Its gradient is that of the node's losses, plus that of the model's own regularisers.
            surrogate = sum(tensorflow.reduce_sum(y * cotangent) for y, cotangent in terms) + sum(
                self.model.losses
            )
        self.optimizer.apply(tape.gradient(surrogate, variables), variables)
        return result

    def get_state(self) -> dict[str, np.ndarray]:
        return {name: _to_numpy(variable) for name, variable in self._variables().items()}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        variables = self._variables()
        for name in sorted({*variables, *state}):
            if name.startswith("model/") or (name in state and self.optimizer is not None):
                shapes = [tuple(side[name].shape) if name in side else None for side in (state, variables)]
                if shapes[0] != shapes[1]:
                    raise ShapeError(f"The variable {name} was saved as {shapes[0]}, but is {shapes[1]}.")
        for name in variables.keys() & state.keys():
            variables[name].assign(state[name])

    def _variables(self) -> dict[str, Any]:
        # Keras numbers layers across the whole process, so positions are steadier than names.
        metrics = {id(variable) for variable in self.model.metrics_variables}
        own = (variable for variable in self.model.variables if id(variable) not in metrics)
        found = {f"model/{n}": variable for n, variable in enumerate(own)}
        if self.optimizer is not None and self.model.trainable_variables:
            if not self.optimizer.built:
                self.optimizer.build(self.model.trainable_variables)
            found |= {f"optimizer/{n}": variable for n, variable in enumerate(self.optimizer.variables)}
        return found
