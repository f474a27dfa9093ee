"""float32 products on tensor cores. Small integers keep them exact."""

from dataclasses import replace

import numpy as np

import vktrace
import vktrace.numpy as jnp
from vktrace import lax, nn
from vktrace.compiler.device_model import H100

_AT_ANY_SIZE = replace(H100, most_thin_flops=0, many_lines=64, shallowest_split=256)


def wide_product(b, item):
    """Rows and columns of very different sizes, some of which no common scale can hold."""
    if b.depth:
        return None
    m, n, k = b.rng.choice([(256, 256, 264), (257, 300, 256), (40, 72, 6000), (700, 520, 130)])
    x, y = b.tame((m, k), np.dtype(np.float32)), b.tame((n, k), np.dtype(np.float32))
    rows, columns = (
        np.float32([b.rng.choice([1] * 99 + [2.0**-50, 2.0**10]) for _ in range(count)]) for count in (m, n)
    )
    product = jnp.matmul(x * rows[:, None], y.T * columns, precision="tensorfloat32")
    b.show(product.T if b.rng.random() < 0.5 else product)
    return item


WEIGHTS = {wide_product: 0.05}


def _program(function, *shapes, preferred="scaled"):
    def change(target):
        return replace(target, preferred_matmul=preferred, model=_AT_ANY_SIZE)

    allowed = vktrace.default_matmul_precision("tensorfloat32")(function)
    return allowed, shapes, [np.float32] * len(shapes), change


def _convolve(x, w):
    return lax.conv(x, w, (1, 1), "SAME")


def _uniform_attention(v):
    return nn.dot_product_attention(v * 0, v * 0, v)


PROGRAMS = [
    _program(lambda a, b: a.T @ b, (1100, 19), (1100, 21)),
    _program(lambda a, b: jnp.einsum("ibk,bkj->bij", a, b), (20, 2, 70), (2, 70, 24), preferred=None),
    _program(lambda a, b: jnp.einsum("ibk,jkb->bij", a, b), (20, 2, 70), (24, 70, 2)),
    _program(lambda *xs: jnp.dot(*(x.astype(np.float16).astype(np.float32) for x in xs)), (20, 24), (24, 20)),
    _program(_convolve, (2, 8, 6, 6), (16, 8, 3, 3)),
    _program(_uniform_attention, (1, 32, 1, 32)),
    _program(_uniform_attention, (1, 32, 1, 160)),
]
