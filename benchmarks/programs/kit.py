"""What a program is built from: a library, a choice of size, and seeded data."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from cases import Case, Tolerance

# An array of either library, and a tree of them.
Array = Any
Tree = Any
Size = TypeVar("Size")


class Kit:
    """`jax` is JAX or vktrace. Data is drawn with NumPy, so that both get the same."""

    def __init__(self, jax: Any, small: bool) -> None:
        self.jax, self.jnp, self.lax, self.nn, self.random = jax, jax.numpy, jax.lax, jax.nn, jax.random
        self.small = small
        self.rng = np.random.default_rng(0)

    def size(self, full: Size, small: Size) -> Size:
        return small if self.small else full

    def normal(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        values = self.rng.standard_normal(shape, dtype=np.float32)
        values *= scale
        return values

    def uniform(self, *shape: int, low: float = 0.0, high: float = 1.0) -> np.ndarray:
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def integers(self, *shape: int, below: int) -> np.ndarray:
        return self.rng.integers(0, below, shape, dtype=np.int32)

    def matrix(self, *shape: int) -> np.ndarray:
        """Weights, or a stack of them, that keep the variance of what they multiply."""
        return self.normal(*shape, scale=shape[-2] ** -0.5)

    def filters(self, side: int, inputs: int, outputs: int) -> np.ndarray:
        return self.normal(side, side, inputs, outputs, scale=(side * side * inputs) ** -0.5)

    def dense_layers(self, *widths: int) -> list[tuple[np.ndarray, np.ndarray]]:
        return [(self.matrix(*pair), self.normal(pair[1], scale=0.1)) for pair in itertools.pairwise(widths)]

    def case(
        self, function: Callable[..., Tree], *arguments: Tree, tolerance: Tolerance | list[Tolerance]
    ) -> Case:
        return Case(self.jax.jit(function), self.jax.device_put(arguments), tolerance)
