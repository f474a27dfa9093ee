"""Selections from sorts, scans with a user's operator, and scatters whose places repeat."""

from dataclasses import replace

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.builder import Item
from vktrace import lax
from vktrace.compiler.device_model import H100

F32, I32 = np.float32, np.int32


def part_of_sort(b, item):
    x = jnp.atleast_1d(item.x)
    if not x.size:
        return None
    axis, descending = b.rng.randrange(x.ndim), b.rng.random() < 0.4
    length, function = x.shape[axis], b.rng.choice([jnp.sort, jnp.argsort])
    ordered = jnp.moveaxis(function(x, axis, descending=descending), axis, -1)
    count, rank = b.rng.choice([1, 2, 5, 11]), b.rng.randrange(length)
    chosen = b.rng.choice(
        [
            lambda: ordered[..., :count],
            lambda: ordered[..., ::-1][..., 1 : 1 + count],
            lambda: ordered[..., rank : rank + 2],
            lambda: jnp.take(ordered, b.tame((2,), np.dtype(I32)) + rank, -1, mode="clip"),
            lambda: lax.dynamic_slice_in_dim(ordered, b.tame((), np.dtype(I32)) + rank, 1, x.ndim - 1),
        ]
    )()
    return Item(chosen, max(item.bound, length))


def _restarting_maximum(earlier, later):
    return earlier[0] | later[0], jnp.where(later[0], later[1], jnp.maximum(earlier[1], later[1]))


def running_maximum_in_segments(b, item):
    x = jnp.atleast_1d(item.x)
    starts = b.tame(x.shape, np.dtype(I32)) > 1
    totals = lax.associative_scan(
        _restarting_maximum, (starts, x), b.rng.random() < 0.4, b.rng.randrange(x.ndim)
    )
    return Item(totals[1], item.bound)


WEIGHTS = {part_of_sort: 1.5, running_maximum_in_segments: 0.7}
# For `targets.py`: with these, small arrays take the paths of large ones.
MODEL_OPTIONS = {
    "longest_network_sort": [4],
    "radix_tile": [(1, 2), (4, 3)],
    "most_merged_keys": [0],
    "scanned_run": [2, 4],
    "scattered_run": [2, 4],
    "collected_places": [16],
}


def _with(cores=1, subgroups=True, **figures):
    def change(target):
        size = target.subgroup_size if subgroups else None
        return replace(target, cores=cores, subgroup_size=size, model=replace(H100, **figures))

    return change


_SMALL_TILES = _with(longest_network_sort=4, radix_tile=(1, 2), most_merged_keys=0)
_FEW_HELD = _with(invocations_per_core=32, usual_row_elements=2, most_merged_keys=0)


def _ends_and_middle(x):
    ordered = jnp.sort(x, 0)
    return (
        ordered[:3],
        ordered[1:4],
        ordered[-12:],
        ordered[150],
        jnp.sort(x + 1, 0)[70, 1],
        jnp.argpartition(x, 2, 0)[:2],
    )


def _picks(x, ranks):
    ordered = jnp.sort(x)
    doubled = jnp.broadcast_to((ordered + ordered)[:, None, ::-1], (3, 2, 80))[1:]
    return doubled[0, 1, ranks[0] + 40], jnp.take(ordered.T, ranks + 5, 0)


def _read_whole(x):
    sort = (jnp.sort(x + number) for number in range(4))
    chain = next(sort)
    for _ in range(110):
        chain = -chain + 1
    return chain[:2], next(sort)[::2], next(sort).reshape(2, -1)[:, :1], jnp.pad(next(sort), 1)[:2]


def _joined_and_looped(x):
    joined = jnp.concatenate([x, jnp.sort(x)])[78:82]
    return joined, lax.scan(lambda total, y: (total + y, total), x[0], jnp.sort(-x))


def _gradients_of_sorts(x, ranks):
    def parts(x):
        ordered = jnp.sort(x, 0)
        return ordered[-2:].sum() + ordered[ranks[0] + 40].sum() + ordered[ranks + 9].sum()

    def dense(x):
        return jnp.sort(x + 1, 0)[::2].sum() + jnp.sort(-x, 0)[1:].sum()

    return vktrace.grad(parts)(x), vktrace.grad(dense)(x)


def _affine(earlier, later):
    return later[0] @ earlier[0], (later[0] @ earlier[1][..., None])[..., 0] + later[1]


def _affine_maps(m, v):
    return lax.associative_scan(_affine, (m, v), reverse=True)


def unrolled_scan(operator, xs, axis=0):
    """As JAX writes it out: each half is spread out with zeros, and the two are added."""
    length = xs[0].shape[axis]

    def part(xs, start, stop=None, stride=1):
        return [lax.slice_in_dim(x, start, stop, stride, axis) for x in xs]

    def spread(x, first):
        widths = (first, length - first - 2 * x.shape[axis] + 1, 1)
        return lax.pad(x, np.zeros((), x.dtype), [widths if n == axis else (0, 0, 0) for n in range(x.ndim)])

    if length < 2:
        return xs
    odd = unrolled_scan(operator, operator(part(xs, 0, length - 1, 2), part(xs, 1, None, 2)), axis)
    rest = operator(part(odd, 0, (length - 1) // 2), part(xs, 2, None, 2))
    even = [jnp.concatenate(pair, axis) for pair in zip(part(xs, 0, 1), rest, strict=True)]
    return [spread(x, 0) + spread(y, 1) for x, y in zip(even, odd, strict=True)]


def _decay(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def _unrolled_recurrence(a, x):
    def batched(a, x):
        return vktrace.vmap(lambda x: unrolled_scan(_decay, [a, x])[1], 1)(x)

    y, pullback = vktrace.vjp(batched, jnp.sign(a), x)
    return y, pullback(x.swapaxes(0, 1) + 1)


def _unrolled_folds(x):
    operators = [lax.add, lax.mul, lambda a, b: a + b + b, lax.max]
    return [unrolled_scan(lambda a, b, f=f: [f(*a, *b)], [jnp.sign(x.T)], 1) for f in operators]


def _other_interleavings(x):
    def spread(x):
        return lax.pad(x, 0.0, [(1, 0, 1), (0, 0, 0)])

    halves = lax.slice_in_dim(x, 0, 20, 2)
    sums = [spread(halves) + spread(y) for y in (x.T[:, 1::2].T, halves.T.reshape(10, 3), halves[::-1])]
    return sums, spread(halves) + jnp.zeros(x.shape), lax.pad(halves[:2], 0.0, [(1, 0, 1), (0, 0, 0)]) + x[:4]


def _scatters(x, at):
    table, wide = jnp.zeros(5, x.dtype), jnp.zeros(9000, x.dtype)
    return (
        table.at[at].add(x),
        table.at[at].multiply(jnp.sign(x)),
        wide.at[at * 999].max(x),
        wide.at[at[:9]].min(x[:9]),
    )


# As in `rare.py`.
PROGRAMS = [
    (jnp.argsort, [(2, 300)], [np.int16], _SMALL_TILES),
    (jnp.argsort, [(2, 100)], [np.int8], _SMALL_TILES),
    (lambda x: jnp.argsort(x.astype(np.int64) << 31), [(1030,)], [I32], _with(radix_tile=(8, 2))),
    (jnp.argsort, [(130,)], [bool], lambda target: replace(target, shared_bytes=16 << 10)),
    (lambda x: (x[:, :9].T.cumsum(0), lax.cumsum(x.T[:, :16], 1)), [(16, 4100)], [F32], _with()),
    (
        lambda x: (jnp.argsort(x), jnp.argsort(x[:, None]), jnp.median(x + 1)),
        [(1100,)],
        [F32],
        _with(subgroups=False, usual_row_elements=1),
    ),
    (_ends_and_middle, [(301, 2)], [F32], _with(most_merged_keys=0)),
    (lambda x: lax.top_k(x / 2, 9), [(2, 101)], [F32], _with()),
    (lambda x: (jnp.argsort(x / 3)[:2], jnp.argsort(x / 3)[77]), [(150,)], [np.float16], _FEW_HELD),
    (_picks, [(3, 80), (2,)], [F32, I32], _with()),
    (lambda x: (abs(jnp.sort(x)).sum(1), jnp.sort(x)[::-1].max()), [(3, 9)], [F32], _with()),
    (
        lambda x: (jnp.sort(x), lax.sort_key_val(x.astype(np.int8)[::-1], x)[1]),
        [(2, 300)],
        [F32],
        _SMALL_TILES,
    ),
    (lambda x: lax.sort_key_val(x * x < 2, x)[1], [(300,)], [np.float16], _SMALL_TILES),
    (_read_whole, [(80,)], [F32], _with()),
    (_joined_and_looped, [(80,)], [F32], _with()),
    (lambda x: jnp.zeros(9).at[jnp.argsort(x)].add(x), [(9,)], [F32], _with()),
    (_gradients_of_sorts, [(80, 3), (2,)], [F32, I32], _with()),
    (lambda x: (lax.cumsum(x, 0, reverse=True) + 1, x.ravel().cumsum()), [(7001, 3)], [F32], _with(cores=16)),
    (lambda x: lax.associative_scan(lambda a, b: a + b + 1, x), [(40,)], [I32], _with()),
    (
        _affine_maps,
        [(20, 2, 3, 3), (20, 2, 3)],
        [I32] * 2,
        lambda target: replace(target, shared_bytes=16 << 10),
    ),
    (_unrolled_recurrence, [(18, 3), (18, 4, 3)], [F32] * 2, _with()),
    (_unrolled_folds, [(17, 2)], [F32], _with()),
    (_other_interleavings, [(20, 3)], [F32], _with()),
    (
        lambda x, at: jnp.zeros((9, 1500)).at[at].add(x),
        [(80, 1500), (80,)],
        [F32, I32],
        _with(smallest_sorted_scatter=0),
    ),
    (_scatters, [(3001,)] * 2, [F32, I32], _with(small_size=64)),
    (lambda x, at: jnp.zeros((3, 64), I32).at[at].add(x), [(300, 64), (300,)], [I32] * 2, _with()),
]
