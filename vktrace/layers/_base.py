"""What a layer is, and layers in a row."""

from __future__ import annotations

import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vktrace import random
from vktrace.calls.jit import eval_shape
from vktrace.core.errors import ArgumentError, ShapeError
from vktrace.core.tensor import type_of
from vktrace.layers import _imported

Tree = Any
Key = Any


class Layer(ABC):
    """A function with weights. `params` are learned by gradients, and `state` is updated by `apply`.

    >>> model = layers.Sequential(layers.Dense(32), nn.relu, layers.Dense(10))
    >>> params, state = model.init(random.key(0), vktrace.ShapeDtypeStruct((1, 784), "float32"))
    >>> logits, state = model.apply(params, state, jnp.ones((5, 784)))
    """

    def init(self, key: Key, x: Any) -> tuple[Tree, Tree]:
        """Fresh `(params, state)` for inputs like `x`. Only its shape and dtype are read."""
        return {}, {}

    @abstractmethod
    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        """The output and the next state. The state changes, and `key` is used, only in `training`."""


@dataclass(frozen=True)
class Function(Layer):
    """A plain function in the place of a layer."""

    function: Callable[[Any], Any]

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        return self.function(x), state


@dataclass(frozen=True, eq=False)
class Imported(Layer):
    """A model from `vktrace.onnx.load` or `vktrace.torch.load`. Its `params` start as its `weights`.

    Several inputs come as a dict by name, and several outputs leave as one. A PyTorch model's buffers are
    the `state`. It trains in the mode that it has, and is evaluated in evaluation mode.
    """

    model: Any

    def init(self, key: Key, x: Any) -> tuple[Tree, Tree]:
        return dict(self.model.weights), _imported.state_of(self.model)

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        return _imported.call(self.model.with_weights(params), state, x, training, key)


def as_layer(part: Any) -> Layer:
    if isinstance(part, Layer):
        return part
    if isinstance(part, type):
        raise ArgumentError(f"{part.__name__} is a class, not a layer.", f"write `{part.__name__}(...)`.")
    if not callable(part):
        raise ArgumentError(f"Expected a layer or a function of one array, but got {part!r:.60}.")
    return Imported(part) if _imported.is_imported(part) else Function(part)


@dataclass(frozen=True, init=False)
class Sequential(Layer):
    """Layers and plain functions, one after the other. `params` and `state` are lists, one entry each."""

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer | Callable[[Any], Any]) -> None:
        object.__setattr__(self, "layers", tuple(map(as_layer, layers)))

    def init(self, key: Key, x: Any) -> tuple[Tree, Tree]:
        params, state = [], []
        for position, layer in enumerate(self.layers):
            own_params, own_state = layer.init(random.fold_in(key, position), x)
            x, _ = eval_shape(layer.apply, own_params, own_state, x)
            params.append(own_params)
            state.append(own_state)
        return params, state

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        if not len(params) == len(state) == len(self.layers):
            raise ArgumentError(
                f"Sequential has {len(self.layers)} layers, but got params for {len(params)} "
                f"and state for {len(state)}."
            )
        next_state = []
        for position, layer in enumerate(self.layers):
            own_key = None if key is None else random.fold_in(key, position)
            x, own_state = layer.apply(params[position], state[position], x, training=training, key=own_key)
            next_state.append(own_state)
        return x, next_state


def require_counts(layer: Layer, *names: str) -> None:
    for name in names:
        value = getattr(layer, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < 1:
            raise ArgumentError(f"{type(layer).__name__}'s {name} must be a positive integer, not {value!r}.")


def shape_of(layer: Layer, x: Any, layout: str, minimum: int, maximum: int | None = None) -> tuple[int, ...]:
    """The shape of `x`, whose rank must lie within these bounds."""
    found = type_of(x)
    if found.ndim < minimum or (maximum is not None and found.ndim > maximum):
        raise ShapeError(f"{type(layer).__name__} takes {layout}, but got {found}.")
    return found.shape


def require_width(layer: Layer, x: Any, width: int) -> None:
    if type_of(x).shape[-1:] != (width,):
        raise ShapeError(
            f"{type(layer).__name__} has weights for a last axis of length {width}, but got {type_of(x)}."
        )
