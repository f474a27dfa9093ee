"""Layers over vectors: Dense, Embedding, Flatten and Dropout."""

import math
from dataclasses import dataclass
from typing import Any

import vktrace.numpy as jnp
from vktrace import random
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError
from vktrace.core.tensor import type_of
from vktrace.layers._base import Key, Layer, Tree, require_counts, require_width, shape_of
from vktrace.quantization import QuantizedArray


def initial_weight(key: Key, shape: tuple[int, ...]) -> Any:
    """Uniform, with a variance of one over the number of inputs to each output."""
    limit = math.sqrt(3 / max(math.prod(shape[:-1]), 1))
    return random.uniform(key, shape, minval=-limit, maxval=limit)


@dataclass(frozen=True)
class Dense(Layer):
    """`x @ weight + bias` over the last axis, with a weight of shape `[inputs, features]`.

    As the last layer of a model graph's node, it may leave `features` to the shape of its target.
    """

    features: int | None = None
    use_bias: bool = True

    def __post_init__(self) -> None:
        if self.features is not None:
            require_counts(self, "features")

    def init(self, key: Key, x: Any) -> tuple[Tree, Tree]:
        if self.features is None:
            raise ArgumentError(
                "Dense needs `features`, unless it is the last layer of a model graph's node."
            )
        inputs = shape_of(self, x, "[..., features]", 1)[-1]
        bias = {"bias": jnp.zeros(self.features)} if self.use_bias else {}
        return {"weight": initial_weight(key, (inputs, self.features)), **bias}, {}

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        require_width(self, x, params["weight"].shape[0])
        y = jnp.asarray(x) @ params["weight"]
        return y + params["bias"] if self.use_bias else y, state


@dataclass(frozen=True)
class Embedding(Layer):
    """A learned vector for each integer from 0 to `count - 1`. Any other integer gives NaN."""

    count: int
    features: int

    def __post_init__(self) -> None:
        require_counts(self, "count", "features")

    def init(self, key: Key, x: Any) -> tuple[Tree, Tree]:
        return {"table": random.normal(key, (self.count, self.features)) / math.sqrt(self.features)}, {}

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        if type_of(x).dtype not in dtypes.INTEGERS:
            raise DTypeError(f"Embedding takes integers, but got {type_of(x)}.")
        # Narrow integers could not be compared with `count`.
        x = jnp.asarray(x, jnp.int32 if type_of(x).dtype.itemsize < 4 else None)
        table = params["table"]
        if isinstance(table, QuantizedArray):
            rows = table[jnp.clip(x, 0, self.count - 1)]
        else:
            rows = jnp.take(table, x, axis=0, mode="clip")
        return jnp.where(((x >= 0) & (x < self.count))[..., None], rows, jnp.nan), state


@dataclass(frozen=True)
class Flatten(Layer):
    """Joins all axes after the batch into one."""

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        batch, *others = shape_of(self, x, "[batch, ...]", 1)
        return jnp.reshape(x, (batch, math.prod(others))), state


@dataclass(frozen=True)
class Dropout(Layer):
    """In training, zeroes each element with probability `rate`, and scales the others to keep the mean."""

    rate: float

    def __post_init__(self) -> None:
        if not 0 <= self.rate < 1:
            raise ArgumentError(f"Dropout's rate must be at least 0 and below 1, not {self.rate!r}.")

    def apply(
        self, params: Tree, state: Tree, x: Any, *, training: bool = False, key: Key = None
    ) -> tuple[Any, Tree]:
        if not training or self.rate == 0:
            return x, state
        if key is None:
            raise ArgumentError("Dropout needs a key in training.", "pass `key=random.key(step)` to `apply`.")
        kept = random.bernoulli(key, 1 - self.rate, type_of(x).shape)
        return jnp.where(kept, jnp.multiply(x, 1 / (1 - self.rate)), 0), state
