"""Builds random functions whose results are exact, so that any difference from NumPy is a fault.

Every float holds a whole number, and each value carries a bound on its size. While the bounds stay within
what a dtype holds exactly, no order of summation and no extra precision can change a bit.
A *wild* float has no bound, so only operations that move, compare or round once take it as it is.
"""

import math
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np

import vktrace
import vktrace.numpy as jnp
from vktrace import lax
from vktrace.core import dtypes
from vktrace.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOATS, INT32
from vktrace.ops.views import slice_p

SMALL_LENGTHS = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17]
EDGE_LENGTHS = [15, 24, 31, 32, 33, 63, 64, 65, 100, 127, 128, 129, 255, 256, 257]
LONG_LENGTHS = [511, 512, 1023, 1024, 1025, 2048, 4097, 8192, 16384, 16388, 65536, 70001]
MAX_SIZE = 1 << 18
EXACT = {FLOAT32: 1 << 24, FLOAT16: 1 << 11, BFLOAT16: 1 << 8}
DTYPES = [FLOAT32] * 8 + [INT32] * 2 + [FLOAT16, BFLOAT16, BOOL]
DTYPES += [dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.UINT16, dtypes.UINT32]
TAME = 7
WILD = math.inf


class Item(NamedTuple):
    x: vktrace.Array
    bound: int


class Menu(NamedTuple):
    """What a builder chooses from."""

    # The weight of each operation.
    operations: dict
    dtypes: list
    # Whether there may be NaN and infinities, which not every target keeps.
    has_specials: bool
    is_differentiated: bool = False

    def differentiable(self):
        """Derivatives make fractions, which only float32 holds closely enough."""
        kept = {op: weight for op, weight in self.operations.items() if not hasattr(op, "has_no_derivative")}
        return Menu(kept, [FLOAT32, INT32], False, True)


def not_differentiated(operation):
    operation.has_no_derivative = True
    return operation


def wild_data(rng, shape, dtype, has_specials):
    """Numbers from all over the dtype's range, but no subnormal ones, which may be flushed."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    if dtype not in FLOATS:
        lowest, highest = dtypes.extremes(dtype)
        drawn = numbers.integers(lowest, highest, shape, dtype, endpoint=True)
        return np.where(
            numbers.random(shape) < 0.3, numbers.choice([lowest, highest, 0], shape).astype(dtype), drawn
        )
    limits = ml_dtypes.finfo(dtype)
    exponents = numbers.integers(limits.minexp, limits.maxexp - 1, shape)
    drawn = np.ldexp(numbers.uniform(1, 2, shape), exponents // numbers.choice([1, 8, 64], shape))
    edges = [0, 1, 0.5, 2**31, float(limits.max), float(limits.tiny), *[np.inf, np.nan] * has_specials]
    edges = [edge for edge in edges if not float(limits.max) < edge < np.inf]
    drawn = np.where(numbers.random(shape) < 0.3, numbers.choice(edges, shape), drawn)
    return np.asarray(drawn * numbers.choice([-1, 1], shape)).astype(dtype)


def random_data(rng, shape, dtype):
    lowest = 0 if dtype.kind in "bu" else -3
    numbers = np.random.default_rng(rng.getrandbits(32)).integers(lowest, 2 if dtype == BOOL else 4, shape)
    return np.asarray(numbers).astype(dtype)


class Builder:
    """Adds random operations on the items in its pool to the trace in progress."""

    def __init__(self, seed, items, menu, depth=0):
        self.rng, self.pool, self.menu, self.depth = random.Random(seed), list(items), menu, depth
        # Results that are checked, though nothing is computed from them.
        self.finished, self.gradients = [], []

    def grow(self, steps, first=None):
        # Each graph favours a few operations, so that rare ones meet each other too.
        weights = [weight * self.rng.choice([0.1, 0.1, 1, 1, 8]) for weight in self.menu.operations.values()]
        for step in range(steps):
            (operation,) = self.rng.choices(list(self.menu.operations), weights)
            operation = first if first and not step else operation
            made = operation(self, self.pick())
            if made is None or made.x.size > MAX_SIZE or made.x.ndim > 6:
                continue
            if made.x.dtype not in FLOATS:
                fits = made.x.dtype.kind == "i" and made.bound < 1 << (8 * made.x.itemsize - 1)
                self.pool.append(made if fits else Item(made.x, 1 << 8 * made.x.itemsize))
            else:  # One rounding of an exact total is repeatable, but what is computed from it is not.
                is_rounded = EXACT[made.x.dtype] < made.bound < WILD
                (self.finished if is_rounded else self.pool).append(made)
        return self

    def dead_ends(self):
        """The computed items that nothing reads, or that only lend a few elements to a later operation."""
        producers = self.pool[0].x.recorder.producers
        read = {
            value for node in producers.values() if node.primitive is not slice_p for value in node.inputs
        }
        return [item for item in self.pool[:-1] if item.x.value in producers and item.x.value not in read]

    def pick(self):
        return self.pool[-1] if self.rng.random() < 0.6 else self.rng.choice(self.pool)

    def within(self, item, bound):
        if item.bound <= bound or item.x.dtype == BOOL:
            return Item(item.x, 1) if item.x.dtype == BOOL else item
        if item.bound == WILD and item.x.dtype in FLOATS:
            # NaN, the infinities, the signs and the sizes all stay apart.
            x = item.x
            size = jnp.where(
                jnp.isinf(x), TAME, jnp.where(abs(x) > 1e4, TAME - 1, jnp.minimum(jnp.ceil(abs(x)), 4))
            )
            return Item(jnp.where(jnp.isnan(x), 5, jnp.where(x < 0, -size, size)).astype(x.dtype), TAME)
        if self.rng.random() < 0.8:
            return Item(lax.rem(item.x, jnp.full_like(item.x, TAME)), TAME)
        return Item(jnp.clip(item.x, 0 if item.x.dtype.kind == "u" else -TAME, TAME), TAME)

    def cast(self, item, dtype):
        item = self.within(item, EXACT[dtype]) if dtype in FLOATS else item
        if dtype.kind in "iu" and (dtype.kind == "u" or item.bound >= 1 << (8 * dtype.itemsize - 1)):
            return Item(item.x.astype(dtype), 1 << 8 * dtype.itemsize)
        return Item(item.x.astype(dtype), item.bound)

    def numeric(self, item):
        return self.cast(item, self.rng.choice([INT32, FLOAT32])) if item.x.dtype == BOOL else item

    def like(self, shape, dtype):
        """Some item of the pool, brought to this shape and dtype."""
        rng, shape = self.rng, tuple(shape)
        same_size = [item for item in self.pool if item.x.size == math.prod(shape)]
        x, bound = self.cast(rng.choice(same_size if same_size and rng.random() < 0.7 else self.pool), dtype)
        if x.size == math.prod(shape):
            return Item(x if x.shape == shape else (x.T if rng.random() < 0.3 else x).reshape(shape), bound)
        if not x.size or not math.prod(shape) or rng.random() < 0.2:
            kept = [rng.choice([1, length]) for length in shape]
            return Item(jnp.broadcast_to(jnp.asarray(random_data(rng, kept, dtype), dtype), shape), 3)
        while x.ndim > len(shape):
            x = x[rng.randrange(len(x))]
        x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
        x = x[
            tuple(
                slice(n if own >= n or rng.random() < 0.5 else 1)
                for own, n in zip(x.shape, shape, strict=True)
            )
        ]
        widths = [(0, n - own if own > 1 else 0, 0) for own, n in zip(x.shape, shape, strict=True)]
        return Item(jnp.broadcast_to(lax.pad(x, jnp.ones((), dtype), widths), shape), max(bound, 1))

    def tame(self, shape, dtype):
        return self.within(self.like(shape, dtype), TAME).x

    def filled(self, shape, dtype):
        """Like `tame`, but of any size, and with no more than a few equal rows or columns."""
        data = random_data(self.rng, shape, dtype)
        return (jnp.asarray(data, dtype) * jnp.sign(self.tame(shape[-1:], dtype) * 2 + 1)).astype(dtype)

    def show(self, x):
        """Check `x` even if it is too large for the pool."""
        self.finished.append(Item(x, WILD))

    def positions(self, shape, length):
        """Indices that repeat, and that are sometimes out of range."""
        if self.rng.random() < 0.4:
            return np.random.default_rng(self.rng.getrandbits(32)).integers(-length - 1, length + 2, shape)
        spread = jnp.arange(math.prod(shape)).reshape(shape) * self.rng.choice([0, 1, 3]) % (length + 1)
        return self.tame(shape, INT32) + spread

    def axes(self, x):
        return tuple(sorted(self.rng.sample(range(x.ndim), self.rng.randint(min(1, x.ndim), x.ndim))))

    def inner(self, seed, tensors, steps):
        """A builder for a body, which sees tame `tensors` and may close over the pool."""
        items = [*self.pool[-2:], *(Item(x, TAME) for x in tensors)]
        return Builder(seed, items, self.menu, self.depth + 1).grow(steps)
