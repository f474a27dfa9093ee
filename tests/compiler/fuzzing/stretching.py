"""Work along short axes, and work on all pairs of two sets."""

from dataclasses import replace

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.builder import WILD, Item, not_differentiated, wild_data
from vktrace import lax
from vktrace.compiler.device_model import H100
from vktrace.core.dtypes import FLOAT32
from vktrace.transforms.host_calls import HostFunction, call_host

F16, F32, I32 = np.float16, np.float32, np.int32


@not_differentiated
def short_axes(b, item):
    """Each step keeps an array's shape, and mixes its elements along the short axis."""
    rng, count = b.rng, b.rng.choice([2, 3, 3, 4, 9, 16])
    shape = [rng.choice([1, 5, 33, 130]), rng.choice([1, 4, 7])]
    shape.insert(axis := rng.choice([0, 1, 2, 2, 2]), count)
    dtype = rng.choice([dtype for dtype in b.menu.dtypes if dtype.kind != "b"])
    x = b.filled(shape, dtype)

    def parts(x):
        return [jnp.roll(lax.index_in_dim(x, n, axis), rng.choice([0, 0, n]), axis - 1) for n in range(count)]

    steps = [
        lambda x: x - x.sum(axis, keepdims=True, dtype=dtype),
        lambda x: x * (x == x.max(axis, keepdims=True)),
        lambda x: x + (x * x).sum(axis, keepdims=True, dtype=dtype) % 5,
        lambda x: jnp.moveaxis(jnp.tensordot(x, b.filled((count, count), dtype), (axis, 0)), -1, axis),
        lambda x: jnp.concatenate(rng.sample(parts(x), count), axis),
        lambda x: x + jnp.take_along_axis(x, x.argmin(axis, keepdims=True), axis),
        lambda x: x + b.filled(shape, dtype).min(axis, keepdims=True),
        lambda x: lax.dynamic_update_slice(jnp.tile(x, (2, 1, 1)), x * 2, (1, 0, 0))[: len(x)],
    ]
    for step in rng.choices(steps, k=rng.randint(1, 5)):
        x = jnp.clip(step(x), 0 if dtype.kind == "u" else -3, 3)
        b.show(x) if rng.random() < 0.2 else None
    if rng.random() < 0.3:
        b.show(jnp.moveaxis(x, axis, -1).astype(FLOAT32).sum(rng.choice([0, (0, 1)])))
    return Item(x, 3)


@not_differentiated
def all_pairs(b, item):
    rng = b.rng
    batch, depth = rng.choice([(), (), (2,), (5,)]), rng.choice([1, 2, 3, 3, 8, 12, 21, 32])
    rows, columns = rng.choice([9, 17, 40, 64, 130]), rng.choice([8, 19, 32, 50, 200])
    x, y = (jnp.sign(b.filled((*batch, n, depth), FLOAT32)) for n in (rows, columns))
    d = x[..., None, :] - y[..., None, :, :]
    pair = rng.choice(
        [
            lambda: (d * d).sum(-1),
            lambda: abs(d).max(-1),
            lambda: x @ y.mT,
            lambda: jnp.einsum("...d,...d->...", d, d),
            lambda: d[..., 0] * d[..., -1],
            lambda: (d * d).sum(-1) + b.filled((rows, columns), FLOAT32),
        ]
    )()
    pair = rng.choice(
        [
            pair,
            pair % 5,
            jnp.roll(pair, 3, -1),
            jnp.negative(-pair),
            jnp.where(jnp.eye(rows, columns, dtype=bool), 0, pair),
        ]
    )
    axis = rng.choice([-1, -2])
    ends = [
        lambda: pair,
        lambda: pair.mT + 1,
        lambda: pair.sum(-1),
        lambda: pair.sum(-2),
        lambda: pair.max(),
        lambda: jnp.pad(pair, 2)[..., 1::2].sum(axis),
        lambda: pair.astype(F16).min(axis),
        lambda: pair.argmin(axis),
        lambda: pair.argmax(),
        lambda: (pair > 2).any(axis),
        lambda: (pair == pair.min(axis, keepdims=True)).sum(rng.choice([-1, -2])),
        lambda: (pair[..., None] * d).sum(-2) + (pair[..., None] * d).sum(-3).max(),
        lambda: (pair[..., None] * d).min((-1, axis - 1)),
        lambda: pair @ y,
        lambda: x.mT @ pair,
    ]
    for end in rng.sample(ends, rng.randint(1, 3)):
        b.show(end())
    return None


@not_differentiated
def extreme_positions(b, item):
    shape, dtype = b.rng.choice([(3, 17), (40, 33), (2, 5000), (70001,)]), b.rng.choice(b.menu.dtypes)
    if dtype.kind == "b":
        x = b.filled(shape, FLOAT32) > 2
    else:
        data = wild_data(b.rng, shape, dtype, b.menu.has_specials and b.rng.random() < 0.5)
        x = jnp.where(b.tame(shape[-1:], FLOAT32) > 2, data[..., :1], jnp.asarray(data, dtype))
    return Item(b.rng.choice([jnp.argmax, jnp.argmin])(x, b.rng.choice([None, 0, -1])), WILD)


WEIGHTS = {short_axes: 2, all_pairs: 2, extreme_positions: 0.5}


def _distances(x, y):
    return ((x[:, None] - y) ** 2).sum(-1)


def _forces(x):
    return vktrace.grad(lambda x: (_distances(x, x) ** 2).sum())(x)


def _nearest_counts(x, y):
    d = _distances(x, y) % 7
    return (d == d.min(1, keepdims=True)).sum(1)


def _two_passes(x, y):
    d = _distances(x, y)
    return (d - d.max(1, keepdims=True)).sum(1)


def _coordinates(x, y):
    d = x[:, None] - y
    turned = jnp.concatenate([d[..., 1:], d[..., :1]], -1)
    return (turned * d % 5).sum((1, 2)), jnp.einsum("ijd,ijd->ij", d, d).max(), (d * (d @ x[:3])).sum(0)


def _near_misses(x, y):
    wide = jnp.broadcast_to(x[:, :1], (len(x), len(y)))
    rolled = jnp.concatenate([x[5:], x[:4]]), jnp.concatenate([x[1:], x])
    return _distances(x, y)[x[:, 0].astype(I32)], (wide[1:] * y[:, 0]).sum(1), rolled


def _with_an_effect(x, y):
    for total in (_distances(x, y).max(), x.sum()):
        call_host(HostFunction(lambda total: [], object(), "call"), [total], (), has_effect=True)
    return _distances(x, y) @ y[:, :2], x[:, 0] @ (x @ y.T)


def _pairs_in_a_loop(x, y):
    return lax.fori_loop(0, 3, lambda _, z: (_distances(x, y) + z[:, None]).min(0).sum() + z, x[:, 0])


def _narrow_layers(x, w):
    for _ in range(4):
        x = (x @ w) % 3
    return x


def _pairs_behind_narrow_layers(x, y, w):
    products = (x @ w @ w) @ y.T
    return products.max(1), (products - products.max(0)).min(1)


def _roots_of_rows(x, y):
    z = x + jnp.sqrt(y * y)[:, None]
    return z == z.max(0), (z % 3 == (z % 3).min(0))


def _collide(f):
    f = f * f.sum(-1, keepdims=True) + (f @ np.arange(18, dtype=F32).reshape(9, 2)).max(-1, keepdims=True)
    return jnp.stack([jnp.roll(f[..., n], n % 3, n % 2) for n in range(9)], -1)


def _many_results(x):
    return [x := x.max(-1, keepdims=True) - x for _ in range(40)]


def _costly_elements(x):
    y = x.max(-1, keepdims=True) - x
    for _ in range(3):
        y = lax.rem(y, 7.0) * 2 + lax.rem(y, 5.0)
    return y


def _update_then_read(x):
    y = jnp.tile(x, (3, 1)).at[1 : len(x) + 1].set(x - x.max(-1, keepdims=True))
    return y[1 : len(x) + 1] * 2, jnp.negative(-x), x.sum(-1) + x.sum(-1)[:7].sum()


def _stacked_steps(x):
    return lax.scan(lambda x, _: (x.max(-1, keepdims=True) - x,) * 2, x, length=3)


def _model(**changes):
    return lambda target: replace(
        target,
        model=replace(
            H100, fewest_pairs=256, small_size=64, smallest_vector_map=8, fewest_serial_rows=1, **changes
        ),
    )


_SETS = [(70, 3), (45, 3)]
# As in rare.py.
PROGRAMS = [
    (_forces, [(70, 3)], [F32], _model()),
    (_forces, [(70, 3)], [F32], _model(submission_flops_per_core=100)),
    (_forces, [(40, 20)], [F32], _model()),
    (_nearest_counts, _SETS, [F32] * 2, _model()),
    (_two_passes, [(20, 101), (41, 101)], [F32] * 2, _model()),
    (_coordinates, _SETS, [F32] * 2, _model()),
    (_with_an_effect, _SETS, [F32] * 2, _model()),
    (lambda x, y: _distances(x, y).argmin(1), [(300, 12), (5000, 12)], [F32] * 2, _model()),
    (lambda x, y, w: (_distances(x, y) * w).sum(0), [*_SETS, (70, 45)], [F32] * 3, _model()),
    (_near_misses, _SETS, [F32] * 2, _model()),
    (_costly_elements, [(5, 16)], [F32], _model()),
    (_update_then_read, [(50, 3)], [F32], _model()),
    (lambda x: (x[:, 0] * 2, x[:, 1] + 1, x.at[:, 2].set(0)), [(50, 3)], [F32], _model()),
    (lambda x, y: _distances(x, y)[:, :9], _SETS, [F32] * 2, _model()),
    (_pairs_in_a_loop, _SETS, [F32] * 2, _model()),
    (lambda x, y: (x @ y.T).max(1), [(70, 12), (45, 12)], [F32] * 2, _model()),
    (lambda x, w: (x * w).sum(1), [(30, 44, 3), (30, 44, 1)], [F32] * 2, _model()),
    (lambda x: jnp.pad(x, ((0, 0), (1, 2), (0, 0))).max(1), [(9, 41, 2)], [F32], _model()),
    (lambda x, y: jnp.pad(_distances(x, y), 1).sum(1), [(30, 12), (45, 12)], [F32] * 2, _model()),
    (lambda x: jnp.concatenate([x * n for n in range(8)]), [(5,)], [F32], _model()),
    (lambda x: lax.reduce_window(x, 0, lax.add, (2, 3), (1, 2), "SAME"), [(9, 11)], [I32], _model()),
    (lambda x: [x + n for n in range(40)], [(4, 2)], [F32], _model()),
    (lambda x: (x - x.max(1, keepdims=True), x.min(1)), [(5, 3, 24)], [F16], _model()),
    (lambda x: x - x.min(-1, keepdims=True), [(132, 3)], [np.int8], _model()),
    (_roots_of_rows, [(30, 20), (30,)], [F32] * 2, _model()),
    (lambda w, x: (w[..., None] * x[:, None]).sum(0), [(40, 20), (40, 12)], [F32] * 2, _model()),
    (_collide, [(10, 13, 9)], [F32], _model()),
    (lambda x: x * x.sum(0) - jnp.roll(x.max(0), 1), [(3, 200)], [I32], _model()),
    (lambda x: jnp.stack([x[n % 2, n:][:40] for n in range(8)], -1), [(2, 50)], [F16], _model()),
    (_many_results, [(5, 3)], [F32], _model()),
    (_stacked_steps, [(50, 3)], [F32], _model()),
    (lambda x: (x.argmax(0), x.argmin(1)), [(20, 3)], [F32], lambda target: replace(target, int64=False)),
    (lambda x, y: (x.argmax(), y.argmin(0)), [(70001,), (20, 3)], [np.int8, np.uint32], _model()),
    (_narrow_layers, [(70, 32), (32, 32)], [F32] * 2, _model()),
    (_pairs_behind_narrow_layers, [(70, 32), (45, 32), (32, 32)], [F32] * 3, _model()),
]
