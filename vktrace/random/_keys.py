"""Keys, and the random bits that they stand for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace import numpy as jnp
from vktrace.calls.array import DeviceArray, Placed
from vktrace.calls.eager import fused
from vktrace.core import dtypes
from vktrace.core.errors import DTypeError, IntegerOverflowError, ShapeError, UnsupportedError
from vktrace.core.key_dtype import KEY, records_of
from vktrace.core.primitive import as_tensor, literal
from vktrace.core.tensor import Tensor, type_of
from vktrace.core.types import ArrayType
from vktrace.ops import elementwise as ew
from vktrace.ops import views
from vktrace.ops.keys import keys_to_words, keys_type, words_to_keys
from vktrace.ops.promotion import ArrayLike, DTypeLike, as_shape, cast
from vktrace.ops.threefry import threefry_first, threefry_mixed

_GENERATOR = "threefry2x32"
# A typed key, or a raw one: a uint32 array of shape (2,).
Key = Any


class _KeyArrayType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, Tensor) and instance.dtype is KEY

    def __call__(cls, data: Any) -> Any:
        return keys_type(data) if isinstance(data, ArrayType) else wrap_key_data(data)


class _PickledKeys(DeviceArray):
    """vktrace 0.1.0 pickled keys as an empty `KeyArray`, followed by the words to fill it with."""

    __slots__ = ()

    def __setstate__(self, state: tuple[None, dict[str, DeviceArray]]) -> None:
        words = state[1]["_data"]
        super().__init__(Placed(keys_type(words.type)), records_of(words.to_host()))
        self.__class__ = DeviceArray  # type: ignore[assignment]


class KeyArray(Tensor, metaclass=_KeyArrayType):
    """Any `Array` of typed keys, for `isinstance` and annotations. Calling it is `wrap_key_data`."""

    __slots__ = ()
    dtype = KEY
    # How many more axes `key_data` has than the keys.
    hidden_axes = 1
    block_until_ready = DeviceArray.block_until_ready

    def __init__(self, data: Any) -> None:
        """Declares what the call takes, which the metaclass answers."""

    def __new__(cls, data: Any = None) -> Any:
        return object.__new__(_PickledKeys)  # Only pickle gets here, as calls end in the metaclass.

    def reshape(self, *shape: Any) -> Tensor:
        """The same keys in another shape."""
        return jnp.reshape(self, shape[0] if len(shape) == 1 else shape)

    def ravel(self) -> Tensor:
        """The keys along one axis."""
        return jnp.ravel(self)

    flatten = ravel


def _check_generator(impl: str | None) -> None:
    if impl not in (None, _GENERATOR):
        raise UnsupportedError(f"The only generator is {_GENERATOR!r}, not {impl!r}.")


def _words(x: ArrayLike, role: str) -> tuple[Tensor, Tensor]:
    """The high and the low word of an integer scalar. Only one of 64 bits has a high one, as in JAX."""
    declared = type_of(x)
    if declared.ndim or declared.dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{role} must be an integer scalar, not {declared}.", "use `vmap` for many of them.")
    zero = literal(np.zeros((), np.uint32))
    if not isinstance(x, Tensor):
        if not -(2**63) <= int(x) < 2**64:
            raise IntegerOverflowError(f"{role} must fit in 64 bits, but is {x}.")
        high, low = (literal(np.array(word, np.uint32)) for word in divmod(int(x) % 2**64, 2**32))
        return high if declared.dtype.itemsize == 8 else zero, low
    return ew.convert(x >> 32, dtypes.UINT32) if x.itemsize == 8 else zero, ew.convert(x, dtypes.UINT32)


@fused("high", "low")
def _paired(high: Tensor, low: Tensor) -> Tensor:
    return views.concatenate([views.reshape(x, (1,)) for x in (high, low)], 0)


def PRNGKey(seed: ArrayLike, *, impl: str | None = None) -> Tensor:
    """A raw key: a uint32 array of shape (2,). It gives the same numbers as `key(seed)`."""
    _check_generator(impl)
    return _paired(*_words(seed, "A seed"))


def key(seed: ArrayLike, *, impl: str | None = None) -> Tensor:
    """A key. The same key always gives the same numbers, so `split` it for each use.

    >>> first, second = random.split(random.key(0))
    >>> noise = random.normal(first, (3,))
    """
    return words_to_keys(PRNGKey(seed, impl=impl))


def key_data(keys: Key) -> Tensor:
    """The keys as a uint32 array, with a last axis of length 2."""
    declared = type_of(keys)
    if declared.dtype is KEY:
        return keys_to_words(keys)
    keys_type(declared)  # It refuses anything but raw keys.
    return as_tensor(keys)


def wrap_key_data(key_bits_array: ArrayLike, *, impl: str | None = None) -> Tensor:
    """Undo `key_data`."""
    _check_generator(impl)
    return words_to_keys(key_data(key_bits_array))


def key_impl(keys: Key) -> str:
    """The name of the keys' generator."""
    key_data(keys)
    return _GENERATOR


def clone(key: Key) -> Key:
    """The same key, for code that marks each deliberate reuse."""
    return _like(key, key_data(key))


def _like(key: Key, data: Tensor) -> Key:
    return words_to_keys(data) if type_of(key).dtype is KEY else data


def _hash(key: Key, counter: Tensor) -> list[Tensor]:
    """The four operands that hash each counter under one key."""
    data = key_data(key)
    if data.ndim != 1:
        raise ShapeError(f"Expected a single key, but got keys of shape {data.shape[:-1]}.", "use `vmap`.")
    words = [views.reshape(views.cut_axis(data, 0, n, n + 1), ()) for n in (0, 1)]
    return [*(views.broadcast_to(word, counter.shape) for word in words), views.zeros(counter.type), counter]


def _derived(key: Key, counter: Tensor) -> Key:
    """Both words come from one expression, and so from one kernel."""
    shape = (*counter.shape, 2)
    operands = _hash(key, views.restore_axes(counter, [counter.ndim], shape))
    first = threefry_first(*operands)
    return _like(key, ew.select(views.iota(shape, -1) == 0, first, first ^ threefry_mixed(*operands)))


def _counters(shape: Any) -> Tensor:
    lengths = as_shape(shape)
    if any(length < 0 for length in lengths):
        raise ShapeError(f"The shape {lengths} has a negative length.")
    return views.reshape(ew.convert(views.iota([math.prod(lengths)]), dtypes.UINT32), lengths)


@fused("key")
def split(key: Key, num: int | Sequence[int] = 2) -> Key:
    """An array of `num` new keys, which are independent of each other."""
    return _derived(key, _counters(num))


@fused("key", "data")
def fold_in(key: Key, data: ArrayLike) -> Key:
    """A new key for each value of the integer scalar `data`, such as a step's number."""
    return _derived(key, _words(data, "fold_in's data")[1])


@fused("key")
def bits(key: Key, shape: Sequence[int] = (), dtype: DTypeLike = None) -> Tensor:
    """Uniformly random unsigned integers, by default uint32, or with `jax_enable_x64` uint64."""
    dtype = dtype_in(dtypes.UNSIGNED, "an unsigned", jnp.uint if dtype is None else dtype)
    operands = _hash(key, _counters(shape))
    mixed = threefry_mixed(*operands)
    if dtype.itemsize < 8:
        return ew.convert(mixed, dtype)
    first = threefry_first(*operands)
    return (cast(first, dtype) << 32) | cast(first ^ mixed, dtype)


def dtype_in(allowed: frozenset[np.dtype], kind: str, dtype: DTypeLike) -> np.dtype:
    found = dtypes.canonical(dtype)
    if found not in allowed:
        raise DTypeError(f"This distribution needs {kind} dtype, not {found}.")
    return found
