"""Operations on values from all over their dtype's range, whose results are still exact."""

import numpy as np

import vktrace.numpy as jnp
from tests.compiler.fuzzing.builder import TAME, WILD, Item, not_differentiated, wild_data
from vktrace import lax
from vktrace.core import dtypes
from vktrace.core.dtypes import BOOL, FLOAT32, FLOATS, INT32


def _wild(b, shape, dtype):
    """Wild numbers that depend on the arguments, so that they are not folded."""
    first, second = (
        jnp.asarray(wild_data(b.rng, shape, dtype, b.menu.has_specials), dtype) for _ in range(2)
    )
    return jnp.where(b.tame(shape, INT32) % 2 == 0, first, second)


@not_differentiated
def wild_values(b, item):
    return Item(_wild(b, item.x.shape, item.x.dtype), WILD) if item.x.dtype != BOOL else None


@not_differentiated
def wild_arithmetic(b, item):
    """Each rounds correctly. What the simplifier drops or replaces must be right for these numbers too."""
    dtype = item.x.dtype if item.x.dtype in dtypes.INTEGERS else FLOAT32
    x, y = _wild(b, item.x.shape, dtype), _wild(b, item.x.shape, dtype)
    if dtype != FLOAT32:
        functions = [jnp.add, jnp.subtract, jnp.multiply, jnp.floor_divide, jnp.remainder, jnp.less]
        return Item(b.rng.choice(functions)(x, y), WILD)
    if not b.menu.has_specials:
        x, y = jnp.clip(x, -1e18, 1e18), jnp.clip(y, -1e18, 1e18)
    forms = [
        x + y,
        x - y,
        x * y,
        x - x,
        x * 0,
        x * 1,
        x + 0,
        x / 4,
        x / 0.125,
        (x + y) - y,
        jnp.maximum(x, y),
    ]
    result = b.rng.choice(forms)
    return Item(jnp.where(abs(result) < 1e-29, 0, result), WILD)


@not_differentiated
def wild_cast(b, item):
    source, dtype = (b.rng.choice([each for each in b.menu.dtypes if each != BOOL]) for _ in range(2))
    if source not in FLOATS and dtype in dtypes.HALVES:
        dtype = FLOAT32  # A large integer may round twice on its way to 16 bits.
    x = _wild(b, item.x.shape, source)
    if dtype in dtypes.HALVES and not b.menu.has_specials:
        x = jnp.clip(x, -6e4, 6e4)
    return Item(x.astype(dtype), WILD)


@not_differentiated
def poisoned(b, item):
    """A few NaN and infinities among whole numbers. Padding must neither spread them nor lose them."""
    if not b.menu.has_specials or not item.x.size:
        return None
    x = jnp.atleast_2d(b.tame(item.x.shape, FLOAT32))
    place = jnp.arange(x.size).reshape(x.shape)
    for _ in range(b.rng.randint(1, 3)):
        where = b.rng.choice([0, x.size - 1, b.rng.randrange(x.size)])
        x = jnp.where(place == where, b.rng.choice([np.nan, np.inf, -np.inf]), x)
    axis, window = b.rng.randrange(x.ndim), [1] * (x.ndim - 1) + [3]
    dtype = b.rng.choice([dtype for dtype in b.menu.dtypes if dtype in FLOATS])
    forms = [
        lambda: x.sum(axis),
        lambda: x.cumsum(axis),
        lambda: lax.cummax(x, axis),
        lambda: lax.reduce_window(x, -np.inf, lax.max, window, [1] * x.ndim, "SAME"),
        lambda: jnp.matmul(
            x.astype(dtype), b.filled((x.shape[-1], 3), dtype), preferred_element_type=FLOAT32
        ),
        lambda: x.at[b.positions((5,), len(x))].add(x[0]),
        lambda: x.at[b.positions((5,), len(x))].max(x[-1]),
    ]
    return Item(b.rng.choice(forms)(), WILD)


@not_differentiated
def rounded_order(b, item):
    """16-bit arithmetic may keep extra bits, but whatever compares or sorts it sees the rounded numbers."""
    dtype = b.rng.choice(sorted(dtypes.HALVES, key=str))
    x = jnp.atleast_1d(b.tame(item.x.shape, dtype)) + 4096
    forms = [
        lambda: jnp.argsort(x),
        lambda: jnp.argsort(-x, 0),
        lambda: x == 4096,
        lambda: x.argmax(-1),
        lambda: x.astype(INT32) % TAME,
    ]
    return Item(b.rng.choice(forms)(), x.size + TAME) if x.size else None


WEIGHTS = {wild_values: 2, wild_arithmetic: 2, wild_cast: 1.5, poisoned: 2, rounded_order: 1}
