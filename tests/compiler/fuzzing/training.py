"""Directed programs, whose results are exact, and random ones for the rules that training steps need."""

import math
from dataclasses import replace

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.builder import TAME, not_differentiated
from tests.compiler.fuzzing.foreign import unrecognised
from vktrace import lax, nn
from vktrace.core.dtypes import BFLOAT16, FLOAT16, FLOAT32


def as_if_large(target):
    """A device so small that arrays of a checkable size take the rules for large ones."""
    model = replace(target.model, small_size=16, invocations_per_core=64, least_unfolded_multiplications=1)
    return replace(target, cores=2, model=model)


def depthwise(layout, strides=None, padding="SAME", **options):
    def convolve(x, w):
        spatial = layout.replace("N", "").replace("C", "")
        numbers = layout, spatial + "IO" if layout[-1] == "C" else "OI" + spatial, layout
        return lax.conv_general_dilated(
            x,
            w,
            strides or (1,) * len(spatial),
            padding,
            dimension_numbers=numbers,
            feature_group_count=x.shape[layout.index("C")],
            **options,
        )

    return convolve


def _with_gradients(function):
    def run(*arrays):
        out, pull_back = vktrace.vjp(function, *arrays)
        return [out, *pull_back((jnp.arange(out.size) % 3 - 1).reshape(out.shape).astype(out.dtype))]

    return run


def _filters_first(x, w):
    return depthwise("NHWC")(x, w.transpose(2, 3, 1, 0))


DEPTHWISE = [
    (_with_gradients(function), shapes, dtype)
    for function, shapes, dtype in [
        (depthwise("NHWC"), [(2, 5, 11, 8), (3, 3, 1, 8)], BFLOAT16),
        (depthwise("NHWC", (2, 2)), [(1, 9, 10, 6), (5, 5, 1, 6)], FLOAT16),
        (depthwise("NCHW", (1, 2)), [(2, 3, 6, 19), (6, 1, 2, 3)], FLOAT32),
        (depthwise("NCW", padding=[(3, 0)]), [(2, 3, 40), (3, 1, 4)], FLOAT16),
        (depthwise("NWC", rhs_dilation=(9,)), [(1, 30, 4), (11, 1, 4)], FLOAT32),
        (depthwise("NHWC"), [(2, 4, 7, 1), (3, 3, 1, 8)], FLOAT32),
        (depthwise("NDHWC", padding="VALID"), [(1, 3, 4, 6, 2), (2, 2, 2, 1, 2)], FLOAT32),
        (_filters_first, [(1, 4, 4, 4), (4, 1, 2, 2)], FLOAT32),
    ]
]


def stem(x, w):
    return lax.conv_general_dilated(x, w, (2, 2), "SAME", dimension_numbers=("NCHW", "HWIO", "NHWC"))


def normalised(x, axes):
    centred = x - x.mean(axes, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + 1e-5)


def batch_norm(x, scale, bias):
    h = x.astype(FLOAT32)
    return ((h - h.mean((0, 1))) / jnp.sqrt(h.var((0, 1)) + 1e-5) * scale + bias).astype(x.dtype)


def group_norm(x, scale, bias):
    groups = x.astype(FLOAT32).reshape(*x.shape[:2], 2, -1)
    return (normalised(groups, (1, 3)).reshape(x.shape) * scale + bias).astype(x.dtype)


def _coarsely(function):
    """Statistics are not exact, and so are rounded."""
    return lambda *arrays: [jnp.round(x * 1.01) + 0.0 for x in function(*arrays)]


def _other_sums(x, y):
    centred = x - x.sum(0)
    return [
        (x - y.sum(0)).sum(0),
        (centred * centred - y).sum(0),
        (y - centred / 2).sum(0),
        (centred * y - 1 / (2 * abs(centred) + 1) * 0).sum(0),
        ((x - (x.sum(0) + y)) * 2).sum(0),
        x.reshape(x.shape[::-1]).T.sum(0),
        y.reshape(-1, 2, 2).sum((0, 2)),
        y.reshape(2, -1, 2, 2).sum((1, 3)),
    ]


def _dropped(drop):
    """Equal scores over a power of two of keys give exact weights."""

    def attend(v):
        with unrecognised():
            return _with_gradients(lambda q, v: drop(nn.softmax(q @ (v * 0).T)) @ v)(v[:16] * 0, v)

    return attend


def _thirds(w):
    return jnp.arange(w.size).reshape(w.shape) % 3 > 0


def upsampled(x):
    """As `jax.image.resize` spells it."""
    for axis, times in (1, 2), (2, 3):
        centres = (jnp.arange(times * x.shape[axis]) + 0.5) / times
        x = jnp.take(x, jnp.floor(centres).astype(int), axis, mode="clip")
    return x


def _in_a_loop(x, w):
    step = _with_gradients(depthwise("NWC"))
    return lax.fori_loop(0, 9, lambda _, xs: [jnp.sign(y) for y in step(*xs)[1:]], [x, w])


@not_differentiated
def statistics(b, item):
    """Sums across memory that can share a pass. They have fractions, and so are checked as gradients are."""
    if b.depth:
        return None
    rng = b.rng
    shape = [
        rng.choice([1, 2, 3]),
        rng.choice([1, 2, 5]),
        1,
        rng.choice([1, 2, 3, 8]),
        rng.choice([2, 5, 8, 36]),
    ]
    shape[2] = max(rng.choice([70_000, 70_000, 5000]) // math.prod(shape) + 1, 64)
    dtype = rng.choice([FLOAT32, FLOAT16, BFLOAT16])
    x, y = (lax.rem(b.filled(shape, dtype).astype(FLOAT32), float(TAME)) for _ in range(2))
    for axes in rng.sample([(0, 1, 2), (1, 2), (2,), (1, 2, 4), (0, 2), (0, 1, 2, 3), (2, 3)], 2):
        centred = x - x.mean(axes, keepdims=True)
        slope = jnp.tanh((y * centred).mean(axes, keepdims=True))
        terms = [y, x * y, centred**2, centred * slope + y, 1 - (centred + centred) / 3, y - centred * y]
        b.gradients += [term.mean(axes) for term in rng.sample(terms, 3)]
    return None


WEIGHTS = {statistics: 0.2}

PROGRAMS = [
    (function, shapes, [dtype] * len(shapes), as_if_large)
    for function, shapes, dtype in [
        *DEPTHWISE,
        (_with_gradients(stem), [(2, 3, 9, 9), (5, 5, 3, 16)], FLOAT16),
        (_with_gradients(stem), [(2, 8, 5, 7), (3, 2, 8, 3)], FLOAT32),
        (_coarsely(_with_gradients(batch_norm)), [(3, 50, 6), (6,), (6,)], FLOAT32),
        (_coarsely(_with_gradients(group_norm)), [(2, 64, 8), (8,), (8,)], FLOAT32),
        (_dropped(lambda w: jnp.where(_thirds(w), w * 2, 0)), [(2048, 4)], FLOAT32),
        (_dropped(lambda w: w * _thirds(w[0]).astype(np.int32)), [(32, 4)], FLOAT32),
        (_dropped(lambda w: w * 2), [(32, 4)], FLOAT32),
        (depthwise("NWC"), [(1, 40, 4), (1, 1, 4)], FLOAT32),
        (_with_gradients(upsampled), [(2, 3, 4, 5)], FLOAT16),
        (_with_gradients(lambda x: x[jnp.arange(8) % 4]), [(4, 5)], FLOAT32),
        (_in_a_loop, [(1, 8, 4), (3, 1, 4)], FLOAT32),
        (_with_gradients(depthwise("NWC")), [(1, 40, 1), (30, 1, 8)], FLOAT32),
        (lambda x: [x.sum(1), x.sum(), (x > 0).sum(0)], [(70, 3)], FLOAT32),
        (_coarsely(_other_sums), [(128, 4)] * 2, FLOAT32),
    ]
]
