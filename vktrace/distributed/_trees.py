"""A tree on its way through an exchange. One that holds JAX's arrays is handled by JAX, and stays JAX's."""

import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

import vktrace.numpy as jnp
from vktrace.calls.array import DeviceArray, from_host
from vktrace.calls.jit import jit
from vktrace.core import dtypes, tracer, tree
from vktrace.core.errors import UnsupportedError
from vktrace.core.key_dtype import KEY
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import ArrayType
from vktrace.distributed._packing import Layout, pack, unpack

Send = Callable[[np.ndarray], np.ndarray]

_pack, _unpack = jit(pack, static_argnums=(0, 1)), jit(unpack, static_argnums=(0, 1, 3))


class OwnTree:
    def __init__(self, x: Any) -> None:
        self.leaves, self.structure = tree.flatten(x)

    @property
    def is_traced(self) -> bool:
        return tracer.is_tracing()

    @property
    def types(self) -> tuple[ArrayType, ...]:
        return tuple(map(type_of, self.leaves))

    def is_on_device(self, types: Sequence[ArrayType]) -> bool:
        """Whether every leaf is a device array of its type already."""
        pairs = zip(self.leaves, types, strict=True)
        return all(isinstance(leaf, DeviceArray) and leaf.type is type for leaf, type in pairs)

    @staticmethod
    def paths(structure: Any) -> list[str]:
        return ["".join(f"[{step!r}]" for step in path) for path in structure.paths()]

    def exchange(self, layout: Layout, send: Send | None, divisor: int) -> Any:
        buffers = _pack(jnp, layout, self.leaves)
        if send is not None:
            # One at a time, so that each makes room for the next.
            for number, buffer in enumerate(buffers):
                buffers[number] = _back_to(buffer, send(buffer.to_host()))
        return self.structure.unflatten(_unpack(jnp, layout, buffers, divisor))


def _back_to(origin: DeviceArray, data: np.ndarray) -> DeviceArray:
    assert origin.placed is not None
    device = origin.device if origin.placed.committed else None
    return from_host(data, ArrayType(data.shape, data.dtype), device)


@functools.cache
def _jitted_by(jax: ModuleType) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return jax.jit(pack, static_argnums=(0, 1)), jax.jit(unpack, static_argnums=(0, 1, 3))


class JaxTree:
    def __init__(self, jax: ModuleType, leaves: list[Any], structure: Any) -> None:
        self._jax, self.leaves, self.structure = jax, leaves, structure

    @property
    def is_traced(self) -> bool:
        return tracer.is_tracing() or any(isinstance(leaf, self._jax.core.Tracer) for leaf in self.leaves)

    @functools.cached_property
    def types(self) -> tuple[ArrayType, ...]:
        return tuple(map(self._type_of, self.leaves))

    def _type_of(self, leaf: Any) -> ArrayType:
        if not isinstance(leaf, self._jax.Array):
            return type_of(leaf)
        if leaf.dtype in dtypes.ALL:
            return ArrayType(leaf.shape, leaf.dtype)
        if self._jax.dtypes.issubdtype(leaf.dtype, self._jax.dtypes.prng_key):
            return ArrayType(leaf.shape, KEY)
        raise UnsupportedError(f"Arrays of dtype {leaf.dtype} cannot be exchanged between ranks.")

    def is_on_device(self, types: Sequence[ArrayType]) -> bool:
        return self.types == types and all(isinstance(leaf, self._jax.Array) for leaf in self.leaves)

    @staticmethod
    def paths(structure: Any) -> list[str]:
        jax, numbered = sys.modules["jax"], structure.unflatten(range(structure.num_leaves))
        return [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(numbered)]

    def exchange(self, layout: Layout, send: Send | None, divisor: int) -> Any:
        jax, (pack, unpack) = self._jax, _jitted_by(self._jax)
        leaves = [leaf if isinstance(leaf, jax.Array) else np.asarray(leaf) for leaf in self.leaves]
        # Keys travel as their words, of which each generator has its own number.
        types, carriers, generators = list(layout.types), list(layout.carriers), {}
        for number in (number for number, type in enumerate(types) if type.dtype is KEY):
            generators[number] = jax.random.key_impl(leaves[number])
            leaves[number] = jax.random.key_data(leaves[number])
            types[number], carriers[number] = ArrayType(leaves[number].shape, dtypes.UINT32), dtypes.UINT32
        layout = layout._replace(types=tuple(types), carriers=tuple(carriers))

        buffers = pack(jax.numpy, layout, leaves)
        if send is not None:
            for number, x in enumerate(buffers):
                buffers[number] = jax.device_put(send(np.asarray(x)), x.device if x.committed else None)
        results = unpack(jax.numpy, layout, buffers, divisor)
        for number, generator in generators.items():
            results[number] = jax.random.wrap_key_data(results[number], impl=generator)
        return self.structure.unflatten(results)


def describe(own: OwnTree | JaxTree) -> list[str]:
    """A line for each leaf, which the ranks compare."""
    return _describe(own.paths, own.structure, own.types)


@functools.lru_cache(maxsize=64)
def _describe(paths: Callable[[Any], list[str]], structure: Any, types: tuple[ArrayType, ...]) -> list[str]:
    return [f"tree{path}: {type}" for path, type in zip(paths(structure), types, strict=True)]


def flattened(x: Any) -> OwnTree | JaxTree:
    # Whoever has JAX's arrays has imported it. Only it knows the containers of Flax and Equinox.
    if (jax := sys.modules.get("jax")) is not None and not tracer.is_tracing():
        try:
            leaves, structure = jax.tree.flatten(x)
        except ValueError:  # Keys that cannot be sorted, which our own trees allow.
            return OwnTree(x)
        if any(isinstance(x, jax.Array) for x in leaves) and not any(isinstance(x, Tensor) for x in leaves):
            return JaxTree(jax, leaves, structure)
    return OwnTree(x)
