"""The single operations that random graphs are made of. Each takes a builder and an item of its pool."""

import math

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.builder import (
    EDGE_LENGTHS,
    EXACT,
    MAX_SIZE,
    SMALL_LENGTHS,
    TAME,
    Builder,
    Item,
    random_data,
)
from vktrace import lax
from vktrace.core import dtypes
from vktrace.core.dtypes import BOOL, FLOAT32, FLOATS, INT32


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
    return b.cast(item, b.rng.choice(b.menu.dtypes))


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
        return Item(b.rng.choice([lax.cummax, lax.cummin])(x, axis, reverse), 32)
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
    index, mode = _random_index(b, x), b.rng.choice(["set", "set", "add", "add", "max", "min", "multiply"])
    mode = "set" if mode == "add" and x.dtype in dtypes.HALVES else mode
    if x[index].size > MAX_SIZE:
        return None
    updates = b.tame(x[index].shape, x.dtype)
    if mode == "multiply" and x.dtype != BOOL:
        updates = jnp.sign(updates)
    return Item(getattr(x.at[index], mode)(updates), TAME * (71 if mode == "add" else 1))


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
    seed, steps, count = b.rng.getrandbits(32), b.rng.randint(0, 3), b.rng.choice([0, 0, 1, 2, 3, 4, 5, 9])

    def step(carry, *extra, salt=0):
        inner = b.inner(seed + salt, [*extra, *carry], steps)
        return [inner.tame(x.shape, x.dtype) for x in carry], inner.within(inner.pool[-1], TAME).x

    kind = b.rng.choice(["scan", "scan", "switch"] + ["while"] * (not b.menu.is_differentiated))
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
        inner = Builder(seed, [Item(x, TAME)], b.menu.differentiable(), depth=1).grow(steps)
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
    control: 4,
    gradient: 2,
    mapped: 2,
}
