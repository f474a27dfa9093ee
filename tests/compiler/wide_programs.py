"""Programs that take each template and pass through float64 or complex numbers, by subject.

Each is (the arguments' shapes, a function of them that gives several results, a template that it takes).
"""

import numpy as np

import vktrace
import vktrace.numpy as jnp
from vktrace import lax
from vktrace.ops.complex import by_parts, conj, is_complex, magnitude, real

PLACES = np.random.default_rng(0).integers(-2, 12, 90)
_NHWC = ("NHWC", "HWIO", "NHWC")


def _table(x, length):
    return np.exp(np.arange(length) / -7 * (1j if is_complex(x) else 1)).astype(x.dtype)


def _maps(x, row, points, empty):
    table = _table(x, 33)
    length = jnp.sqrt((points * points).sum(-1, keepdims=True))
    return [
        (x * row + table) / 3 - 0.1 * table[5],
        x.T * 1.1,
        jnp.pad(x[::-2, 1:], 1, constant_values=table[3]),
        jnp.concatenate([x, row[None]])[PLACES],
        lax.dynamic_update_slice(x, x[:2, :3] / 7, (jnp.argmax(real(row)), 1)),
        jnp.where(real(x) > 0, x, row),
        points / length,
        x.astype(bool),
        empty + 1,
        empty.sum(0),
        empty.prod(0),
        empty.T @ empty,
    ]


def _reductions(x, long, tall, boxes):
    centred = x - x.mean(-1, keepdims=True)
    return [
        centred / (centred * conj(centred)).sum(-1, keepdims=True),
        long.sum(),
        tall.sum(0),
        boxes.sum((0, 2)),
        (1 + x / 50).prod(1),
        boxes.min((1, 2)),
    ]


def _pairs(points):
    apart = points[:, None] - points
    return [(apart / (1 + magnitude(apart).sum(-1, keepdims=True))).sum(1)]


def _products(a, b, row, deep, small):
    return [
        jnp.matmul(a, b, precision="tensorfloat32") + 0.1,
        row @ b,
        jnp.matmul(deep.T, deep, precision="high"),
        small @ small,
    ]


def _small_work(image, filters, x):
    """Little enough to run in every dtype."""
    tied = jnp.floor(real(x)) + (x - real(x))
    convolved = lax.conv_general_dilated(image, filters, (1, 1), "VALID", dimension_numbers=_NHWC)
    unordered = by_parts(lambda part: jnp.where(part > 1, np.nan, part), tied)
    return [convolved, x @ x.T, jnp.argsort(unordered)]


def _attention(q, k, v):
    def attend(q, k, v):
        scores = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T / 3, -np.inf)
        powers = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
        return powers / powers.sum(-1, keepdims=True) @ v

    out, backwards = vktrace.vjp(attend, q, k, v)
    return [out, *backwards(q)]


def _convolutions(image, stem, depthwise):
    def layers(image, stem, depthwise):
        hidden = lax.conv_general_dilated(image, stem, (2, 2), "SAME", dimension_numbers=_NHWC)
        hidden = lax.conv_general_dilated(
            hidden, depthwise, (1, 1), "SAME", dimension_numbers=_NHWC, feature_group_count=8
        )
        return lax.reduce_window(
            hidden, np.zeros((), image.dtype), lax.add, (1, 3, 3, 1), (1, 2, 2, 1), "VALID"
        )

    out, backwards = vktrace.vjp(layers, image, stem, depthwise)
    return [out, *backwards(out)]


def _scans(x, long):
    def affine(first, second):
        return first[0] * second[0], first[1] * second[0] + second[1]

    return [
        lax.cumsum(long),
        lax.cumsum(x, 0, reverse=True),
        lax.cumprod(1 + x / 9, 1),
        lax.cummax(x, 1),
        lax.associative_scan(affine, (x / 4, x), axis=1)[1],
    ]


def _scatters(x, updates):
    at = x.at[PLACES]
    return [
        at.set(updates),
        at.add(updates),
        at.multiply(updates),
        at.min(updates),
        at.max(updates),
        x.at[3].multiply(x[0]),
    ]


def _sorts(x, long):
    # Keys that float32 cannot tell apart.
    close = 1 + real(long) * 1e-10
    return [jnp.sort(x), jnp.argsort(close), *lax.top_k(close, 5), jnp.argmax(close)]


def _loops(w, h, xs, large):
    def cell(h, x):
        h = h @ (w * 0.03) * x + _table(x, 12)
        return h, h.sum()

    def halve(state):
        return state[0] + 1, state[1] * 0.7 + h / 1000

    def accumulate(total, x):
        return total + large * x[0] / 3, None

    return [
        *lax.scan(cell, h, xs),
        *lax.while_loop(lambda state: magnitude(state[1]).max() > 0.1, halve, (0, h)),
        lax.scan(accumulate, large, xs)[0],
        lax.cond(real(h[0]) > 0, lambda x: x * h[1], lambda x: x / 3, xs),
        vktrace.grad(lambda h: magnitude(lax.scan(vktrace.checkpoint(cell), h, xs)[1]).sum())(h),
    ]


def _host_calls(x):
    def step(x, _):
        return vktrace.pure_callback(lambda x: x[::-1] / 3, x, x * 1.1) + 0.1, None

    return [lax.scan(step, x, length=2)[0]]


PROGRAMS = {
    "maps": ([(37, 33), (33,), (300, 3), (0, 4)], _maps, "map"),
    "reductions": ([(5, 67), (70_001,), (2100, 40), (3, 4, 5)], _reductions, "rows"),
    "pairs": ([(130, 3)], _pairs, "pairs"),
    "products": ([(70, 130), (130, 66), (130,), (600, 20), (40, 3, 3)], _products, "matmul_registers"),
    "small_work": ([(1, 4, 4, 2), (2, 2, 2, 3), (3, 20)], _small_work, "sort"),
    "attention": ([(33, 16)] * 3, _attention, "matmul_thin"),
    "convolutions": ([(2, 10, 10, 3), (3, 3, 3, 8), (3, 3, 1, 8)], _convolutions, "rows"),
    "scans": ([(7, 70), (20_001,)], _scans, "scan"),
    "scatters": ([(10, 3), (90, 3)], _scatters, "scan"),
    "sorts": ([(5, 20), (300,)], _sorts, "sort"),
    "loops": ([(12, 12), (12,), (9, 12), (200, 200)], _loops, "loop"),
    "host_calls": ([(5,)], _host_calls, "map"),
}
