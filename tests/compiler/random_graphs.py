"""Builds random functions whose results are exact, so that any difference from NumPy is a fault.

Every float holds a whole number, and each value carries a bound on its size. While the bounds stay within
what a dtype holds exactly, no order of summation and no extra precision can change a bit.
"""

import math
import random
from typing import NamedTuple

import numpy as np

import vktrace
import vktrace.numpy as jnp
from vktrace import lax
from vktrace.core import dtypes, reference, tree
from vktrace.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOATS, INT32
from vktrace.core.tracing import trace_tree

SMALL_LENGTHS = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 9, 12, 16, 17]
EDGE_LENGTHS = [15, 24, 31, 32, 33, 63, 64, 65, 100, 127, 128, 129, 255, 256, 257]
LONG_LENGTHS = [511, 512, 1023, 1024, 1025, 2048, 4097, 8192, 16384, 16388, 65536, 70001]
MAX_SIZE = 1 << 18
EXACT = {FLOAT32: 1 << 24, FLOAT16: 1 << 11, BFLOAT16: 1 << 8}
DTYPES = [FLOAT32] * 8 + [INT32] * 2 + [FLOAT16, BFLOAT16, BOOL]
DTYPES += [dtypes.INT8, dtypes.UINT8, dtypes.INT16, dtypes.UINT16, dtypes.UINT32]
TAME = 7


class Item(NamedTuple):
    x: vktrace.Array
    bound: int


class Case(NamedTuple):
    graph: vktrace.Graph
    arguments: list[np.ndarray]
    donated: tuple[int, ...]
    # How many of the first outputs are gradients. Ties share a derivative, which makes fractions.
    inexact: int


def random_data(rng, shape, dtype):
    lowest = 0 if dtype.kind in "bu" else -3
    numbers = np.random.default_rng(rng.getrandbits(32)).integers(lowest, 2 if dtype == BOOL else 4, shape)
    return np.asarray(numbers).astype(dtype)


class Builder:
    """Adds random operations on the items in its pool to the trace in progress."""

    def __init__(self, seed, items, choices, depth=0):
        self.rng, self.pool, self.choices, self.depth = random.Random(seed), list(items), choices, depth
        self.rounded, self.gradients = [], []

    def grow(self, steps):
        # Each graph favours a few operations, so that rare ones meet each other too.
        weights = [weight * self.rng.choice([0.1, 0.1, 1, 1, 8]) for weight in WEIGHTS.values()]
        for _ in range(steps):
            (operation,) = self.rng.choices(list(WEIGHTS), weights)
            made = operation(self, self.pick())
            if made is None or made.x.size > MAX_SIZE or made.x.ndim > 6:
                continue
            if made.x.dtype not in FLOATS:
                fits = made.x.dtype.kind == "i" and made.bound < 1 << (8 * made.x.itemsize - 1)
                self.pool.append(made if fits else Item(made.x, 1 << 8 * made.x.itemsize))
            else:  # One rounding of an exact total is repeatable, but what is computed from it is not.
                (self.pool if made.bound <= EXACT[made.x.dtype] else self.rounded).append(made)
        return self

    def pick(self):
        return self.pool[-1] if self.rng.random() < 0.6 else self.rng.choice(self.pool)

    def within(self, item, bound):
        if item.bound <= bound or item.x.dtype == BOOL:
            return Item(item.x, 1) if item.x.dtype == BOOL else item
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

    def positions(self, shape, length):
        """Indices that repeat, and that are sometimes out of range."""
        if self.rng.random() < 0.4:
            return np.random.default_rng(self.rng.getrandbits(32)).integers(-length - 1, length + 2, shape)
        spread = jnp.arange(math.prod(shape)).reshape(shape) * self.rng.choice([0, 1, 3]) % (length + 1)
        return self.tame(shape, INT32) + spread

    def axes(self, x):
        return tuple(sorted(self.rng.sample(range(x.ndim), self.rng.randint(min(1, x.ndim), x.ndim))))

    def inner(self, seed, tensors, steps, choices=None):
        """A builder for a body, which sees tame `tensors` and may close over the pool."""
        items = [*self.pool[-2:], *(Item(x, TAME) for x in tensors)]
        return Builder(seed, items, choices or self.choices, self.depth + 1).grow(steps)


def reshape(b, item):
    rest, shape = item.x.size, []
    for _ in range(b.rng.randint(0, 3) if rest else 0):
        shape.append(b.rng.choice([n for n in range(1, 300) if rest % n == 0]))
        rest //= shape[-1]
    shape.insert(b.rng.randint(0, len(shape)), rest)
    return Item(item.x.reshape(shape), item.bound)


def transpose(b, item):
    return Item(item.x.transpose(b.rng.sample(range(item.x.ndim), item.x.ndim)), item.bound)


def cut(b, item):
    def part(length):
        start = b.rng.choice([0, 0, 1, 4, length // 2]) % max(length, 1)
        stop = b.rng.choice([length, b.rng.randint(start, length)])
        return b.rng.choice(
            [slice(None), slice(None, None, -1), slice(start, stop, b.rng.choice([1, 1, 2, 3]))]
        )

    return Item(item.x[tuple(map(part, item.x.shape))], item.bound)


def pad(b, item):
    def widths(length):
        edges = [0, 0, 1, 3, 4, 16] + [-1] * (length > 2)
        return b.rng.choice(edges), b.rng.choice(edges), b.rng.choice([0, 0, 0, 1, 2])

    padding = [widths(length) if b.rng.random() < 0.6 else (0, 0, 0) for length in item.x.shape]
    fill = jnp.asarray(random_data(b.rng, (), item.x.dtype), item.x.dtype)
    return Item(lax.pad(item.x, fill, padding), max(item.bound, 3))


def broadcast(b, item):
    axis = b.rng.randint(0, item.x.ndim)
    shape = (*item.x.shape[:axis], b.rng.choice(SMALL_LENGTHS), *item.x.shape[axis:])
    return Item(jnp.broadcast_to(jnp.expand_dims(item.x, axis), shape), item.bound)


def concatenate(b, item):
    x = jnp.atleast_1d(item.x)
    axis, pieces = b.rng.randrange(x.ndim), [Item(x, item.bound)]
    for _ in range(b.rng.choice([1, 1, 1, 2, 7])):
        length = b.rng.choice([x.shape[axis], 0, 1, 4, 5])
        pieces.append(b.like((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype))
    b.rng.shuffle(pieces)
    return Item(jnp.concatenate([x for x, _ in pieces], axis), max(bound for _, bound in pieces))


def convert(b, item):
    return b.cast(item, b.rng.choice(b.choices))


def arithmetic(b, item):
    item = b.numeric(item)
    other, limit = b.like(item.x.shape, item.x.dtype), EXACT.get(item.x.dtype, math.inf)
    function = b.rng.choice([jnp.add, jnp.subtract, jnp.multiply, jnp.maximum, jnp.minimum])
    each = math.sqrt(limit) if function is jnp.multiply else limit / 2
    (x, m), (y, n) = b.within(item, each), b.within(other, each)
    return Item(function(x, y), m * n if function is jnp.multiply else m + n)


def costly(b, item):
    """Eight times the tanh of a whole number is never near a tie."""
    x = b.cast(item, FLOAT32).x
    return Item(jnp.round(8 * jnp.tanh(x)) + x % 2, 9)


def select(b, item):
    x, other = item.x, b.like(item.x.shape, item.x.dtype)
    left = x if b.rng.random() < 0.7 else jnp.arange(x.size).reshape(x.shape) % 3 > 0
    mask = b.rng.choice([jnp.less, jnp.equal, jnp.greater_equal])(left, b.like(x.shape, left.dtype).x)
    return (
        Item(mask, 1)
        if b.rng.random() < 0.2
        else Item(jnp.where(mask, x, other.x), max(item.bound, other.bound))
    )


def reduce(b, item, axes=None, keepdims=None):
    axes = b.axes(item.x) if axes is None else axes
    options = {"axis": axes, "keepdims": b.rng.random() < 0.4 if keepdims is None else keepdims}
    count, draw = math.prod(item.x.shape[axis] for axis in axes), b.rng.random()
    if draw < 0.55 or not count:
        x, bound = b.within(b.numeric(item), (1 << 24) // max(count, 1))
        return Item(jnp.sum(x, dtype=x.dtype, **options), bound * count)
    if draw < 0.7 and len(axes) == 1:
        return Item(
            b.rng.choice([jnp.argmax, jnp.argmin])(item.x, axes[0], keepdims=options["keepdims"]), count
        )
    return Item(b.rng.choice([jnp.max, jnp.min])(item.x, **options), item.bound)


def normalise(b, item):
    """The pattern of softmax and the norms: a row's total meets the row again."""
    item = b.within(b.numeric(item), 64)
    axes = b.axes(item.x) if b.rng.random() < 0.4 else tuple(range(item.x.ndim))[-1:]
    total = reduce(b, item if item.x.dtype not in dtypes.HALVES else b.cast(item, FLOAT32), axes, True)
    total = total if total.x.dtype in FLOATS else Item(total.x, 1 << 64)
    b.pool += [total] * (b.rng.random() < 0.4)
    return Item(item.x - b.within(b.cast(total, item.x.dtype), 64).x, 128)


def cumulate(b, item):
    x = jnp.atleast_1d(b.within(b.numeric(item), 32).x)
    axis, reverse = b.rng.randrange(x.ndim), b.rng.random() < 0.3
    if b.rng.random() < 0.3:
        return Item(lax.cummax(x, axis, reverse), 32)
    return Item(lax.cumsum(x, axis, reverse), 32 * x.shape[axis])


def sort(b, item):
    x = jnp.atleast_1d(item.x)
    axis = b.rng.randrange(x.ndim)
    return Item(jnp.sort(x, axis), item.bound) if b.rng.random() < 0.5 else Item(jnp.argsort(x, axis), x.size)


def matmul(b, item):
    x, m = b.within(b.numeric(item), TAME)
    x = jnp.atleast_2d(x)
    columns = b.rng.choice(SMALL_LENGTHS + EDGE_LENGTHS)
    shape = (*(x.shape[:-2] if b.rng.random() < 0.5 else ()), x.shape[-1], columns)
    if math.prod(shape) > MAX_SIZE:
        return None
    y = b.tame(shape, x.dtype)
    return Item(x @ y if b.rng.random() < 0.7 else y.mT @ x.mT, m * TAME * x.shape[-1])


def pool(b, item):
    x = b.within(b.cast(item, FLOAT32), 64).x
    window = [
        min(b.rng.choice([1, 2, 3]), max(length, 1)) if n < 3 else 1 for n, length in enumerate(x.shape)
    ]
    strides, padding = [b.rng.choice([1, 2]) for _ in window], b.rng.choice(["SAME", "VALID"])
    start, combine = b.rng.choice([(0.0, lax.add), (-np.inf, lax.max)])
    if not x.size or not x.ndim:
        return None
    return Item(lax.reduce_window(x, start, combine, window, strides, padding), 64 * 27)


def _random_index(b, x):
    shape = b.rng.choice([(), (1,), (5,), (2, 3), (70,)])
    chosen = b.axes(x)[:2]
    return tuple(b.positions(shape, n) if axis in chosen else slice(None) for axis, n in enumerate(x.shape))


def gather(b, item):
    return Item(item.x[_random_index(b, item.x)], item.bound) if item.x.size else None


def scatter(b, item):
    x = b.within(item, TAME).x
    if not x.size:
        return None
    index, mode = _random_index(b, x), b.rng.choice(["set", "set", "add", "add", "max", "min"])
    mode = "set" if mode == "add" and x.dtype in dtypes.HALVES else mode
    if x[index].size > MAX_SIZE:
        return None
    return Item(
        getattr(x.at[index], mode)(b.tame(x[index].shape, x.dtype)), TAME * (71 if mode == "add" else 1)
    )


def window(b, item):
    x = item.x
    shape = [b.rng.choice([length, min(length, 1), b.rng.randint(0, length)]) for length in x.shape]
    starts = [b.rng.choice([0, 1, b.tame((), INT32)]) for _ in shape]
    if b.rng.random() < 0.35:
        return Item(lax.dynamic_slice(x, starts, shape), item.bound)
    update = b.like(shape, x.dtype)
    return Item(lax.dynamic_update_slice(x, update.x, starts), max(item.bound, update.bound))


def control(b, item):
    """A scan, a while loop or a switch, over two arrays that may trade places or pass through."""
    if b.depth > 1:
        return None
    carry = [b.within(item, TAME).x, b.within(b.rng.choice(b.pool), TAME).x]
    seed, steps, count = b.rng.getrandbits(32), b.rng.randint(0, 3), b.rng.choice([0, 1, 2, 3, 4, 5])

    def step(carry, *extra, salt=0):
        inner = b.inner(seed + salt, [*extra, *carry], steps)
        return [inner.tame(x.shape, x.dtype) for x in carry], inner.within(inner.pool[-1], TAME).x

    kind = b.rng.choice(["scan", "scan", "switch"] + ["while"] * (len(b.choices) > 2))
    if kind == "scan":
        xs = b.tame((count, *carry[0].shape[-1:]), carry[0].dtype)
        carry, ys = lax.scan(step, carry, xs, reverse=b.rng.random() < 0.3)
        carry += [ys] if ys.size <= MAX_SIZE else []
    elif kind == "switch":
        branches = [lambda carry, salt=salt: step(carry, salt=salt)[0] for salt in range(b.rng.randint(2, 3))]
        carry = lax.switch(b.tame((), INT32), branches, carry)
    else:
        start = (b.tame((), INT32) % 3, carry)
        carry = lax.while_loop(lambda c: c[0] < count, lambda c: (c[0] + 1, step(c[1], c[0])[0]), start)[1]
    b.rng.shuffle(carry)
    b.pool += [Item(x, TAME) for x in carry[1:]]
    return Item(carry[0], TAME)


def mapped(b, item):
    x, seed, steps = b.within(item, TAME).x, b.rng.getrandbits(32), b.rng.randint(1, 3)
    if b.depth or not x.ndim:
        return None

    def example(x):
        inner = b.inner(seed, [x], steps)
        return inner.within(inner.pool[-1], TAME).x

    axis = b.rng.randrange(x.ndim)
    return Item(vktrace.vmap(example, axis)(x), TAME) if x.shape[axis] <= 33 else None


def gradient(b, item):
    if b.depth:
        return
    seed, steps = b.rng.getrandbits(32), b.rng.randint(1, 4)

    def loss(x):
        inner = Builder(seed, [Item(x, TAME)], [FLOAT32, INT32], depth=1).grow(steps)
        y = inner.cast(inner.pool[-1], FLOAT32).x
        return (y * (jnp.arange(y.size).reshape(y.shape) % 3 + 1)).sum()

    loss = vktrace.checkpoint(loss) if b.rng.random() < 0.25 else loss
    b.gradients.append(vktrace.grad(loss)(b.within(b.cast(item, FLOAT32), TAME).x))


WEIGHTS = {
    reshape: 8,
    transpose: 8,
    cut: 7,
    pad: 5,
    broadcast: 3,
    concatenate: 5,
    convert: 5,
    arithmetic: 12,
    costly: 3,
    select: 4,
    reduce: 8,
    normalise: 6,
    cumulate: 1.5,
    sort: 0.7,
    matmul: 6,
    pool: 1.5,
    gather: 3,
    scatter: 2.5,
    window: 5,
    control: 2,
    gradient: 2,
    mapped: 2,
}


def random_shape(rng, lengths):
    shape = [rng.choice(lengths) for _ in range(rng.choice([0, 1, 1, 2, 2, 2, 2, 2, 3, 3, 4]))]
    while math.prod(shape) > MAX_SIZE:
        shape[rng.randrange(len(shape))] = rng.choice(SMALL_LENGTHS)
    return shape


def build_case(seed, steps, int64):
    rng = random.Random(seed)
    choices = DTYPES + [dtypes.INT64] * int64
    groups = rng.choices([SMALL_LENGTHS, EDGE_LENGTHS, LONG_LENGTHS, [0]], [10, 6, 1.5, 0.2], k=3)
    lengths, dtype = list(map(rng.choice, groups)), rng.choice(DTYPES)
    arguments = [
        random_data(rng, random_shape(rng, lengths), dtype if rng.random() < 0.7 else rng.choice(DTYPES))
        for _ in range(rng.randint(1, 3))
    ]
    donated = tuple(number for number in range(len(arguments)) if rng.random() < 0.3)
    gradients = []

    def function(*inputs):
        b = Builder(seed + 1, [Item(x, 3) for x in inputs], choices).grow(steps)
        gradients.extend(b.gradients)
        shown = [b.pool[-1], *b.rounded, *rng.choices(b.pool, k=rng.choice([0, 1, 1, 2, 4]))]
        return [*b.gradients, *(item.x for item in shown)]

    return Case(trace_tree(function, arguments)[0].graph, arguments, donated, len(gradients))


def check_case(case, device):
    graph, arguments, donated, inexact = case
    inputs = [vktrace.device_put(x, device) for x in arguments]
    results = tree.flatten(vktrace.jit(graph, donate_argnums=donated, device=device)(*inputs))[0]
    for number, (got, wanted) in enumerate(zip(results, reference.evaluate(graph, arguments), strict=True)):
        got, label = np.asarray(got), f"output {number}"
        assert got.dtype == wanted.dtype
        if number < inexact:
            slack = 1e-4 * (1 + np.abs(wanted).max(initial=0))
            np.testing.assert_allclose(got, wanted, rtol=0, atol=slack, err_msg=label)
        else:
            exact = np.float64 if got.dtype in FLOATS else got.dtype
            np.testing.assert_array_equal(got.astype(exact), wanted.astype(exact), err_msg=label)
    for x, original in zip(inputs, arguments, strict=True):
        assert x.is_deleted() or np.asarray(x).tobytes() == original.tobytes()
