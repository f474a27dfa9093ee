"""Directed programs for what only float64 and Fourier transforms reach in the other passes; see rare.py."""

import vktrace.numpy as jnp
from vktrace.core.dtypes import FLOAT32, FLOAT64
from vktrace.ops.elementwise import convert
from vktrace.ops.reductions import reduce_sum


def _wide_sums(x):
    """The halves of each total are shuffled apart."""
    return convert(reduce_sum.over(convert(x, FLOAT64), [1]), FLOAT32)


def _short_transforms(x):
    """Four points need no root of unity but 1 and i, so the results are exact."""
    return jnp.fft.fft((x * x + x) * (1 + 2j), 4)


PROGRAMS = [
    (_wide_sums, [(3, 200)], [FLOAT32], lambda target: target),
    (_short_transforms, [(40, 3)], [FLOAT32], lambda target: target),
]
