"""The programs of `vktrace info --check`. Together with the tiers' trials, they reach every template."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import vktrace.numpy as jnp
from vktrace import lax, nn, random
from vktrace.core import dtypes
from vktrace.transforms.reverse import grad
from vktrace.transforms.user_kernel import kernel

_TWICE = "void main() { uint i = gl_GlobalInvocationID.x; if (i < in0_size) out0[i] = 2 * in0[i]; }"


def _numbers(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    """Small whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(math.prod(shape)).integers(-3, 4, shape).astype(dtype)


def _loops(x: Any) -> Any:
    def step(state: Any) -> Any:
        count, x = state
        return count + 1, lax.cond(count % 2 == 0, lambda x: x * 2, lambda x: x - 1, x)

    total, _ = lax.scan(lambda total, row: (total + row, None), x[0], x)
    return lax.while_loop(lambda state: state[0] < 7, step, (0, total))


def _recurrence(x: Any) -> Any:
    return lax.fori_loop(0, 20, lambda _, x: (3 * x + 1) % 17, x)


def _convolution(x: Any, filters: Any) -> Any:
    groups = x.shape[1] // filters.shape[1]
    return lax.conv_general_dilated(x, filters, (1, 1), "SAME", feature_group_count=groups)


def _attention(q: Any, k: Any) -> Any:
    """The offset keeps results away from zero, where their relative error means nothing."""
    return nn.dot_product_attention(q / 4, k, k + 4)


def _attention_slopes(q: Any, k: Any) -> Any:
    return [1 + slope / 100 for slope in grad(lambda q, k: _attention(q, k).sum(), (0, 1))(q, k)]


def _distances(x: Any) -> Any:
    return ((x[:, None] - x) ** 2).sum(-1)


def _large_matrices(x: Any) -> Any:
    a = x + x.T + 500 * jnp.eye(len(x))
    return jnp.linalg.cholesky(a) + 1, jnp.linalg.solve(a, 100 * x[:, :2]) + 9, jnp.linalg.eigvalsh(a)


def _user_kernel(x: Any) -> Any:
    """It claims so much work that any device cuts it into pieces."""
    return kernel(_TWICE, out_shape=x, grid=x.size, workgroup=1, reference=lambda x: 2 * x, flops=1e16)(x)


def programs() -> dict[str, tuple[Callable[..., Any], list[np.ndarray]]]:
    hard = np.array([0, -0.0, 1, -1, 1e-30, 1e30, 88.5, -1e4, np.inf, -np.inf, np.nan], np.float32)
    integers = np.array([0, 1, -1, 7, -7, 33, 2**31 - 1, -(2**31)], np.int32)
    return {
        "float maths": (lambda x: [f(x) for f in (jnp.exp, jnp.log, jnp.sin, jnp.tanh, jnp.sqrt)], [hard]),
        "NaN and infinity": (lambda x, y: (x / y, x * y, jnp.maximum(x, y), x < y), [hard, hard[:, None]]),
        "integer maths": (lambda x, y: (x // y, x % y, x << y, x >> y), [integers, integers[:, None]]),
        "casts": (lambda x: [x.astype(t) for t in (jnp.int32, jnp.uint8, jnp.float16, jnp.bfloat16)], [hard]),
        "views": (lambda x: jnp.pad(jnp.concatenate([x.T, x.T[::-2]]), 3), [_numbers(130, 131)]),
        "reductions": (lambda x: (x.sum(), x.sum(0), x.argmax(1), x.cumsum(1)), [_numbers(301, 257)]),
        "softmax": (nn.softmax, [_numbers(9, 1000)]),
        "matmul, thin": (jnp.matmul, [_numbers(3, 300), _numbers(300, 65)]),
        "matmul, float32": (jnp.matmul, [_numbers(260, 300), _numbers(300, 257)]),
        "matmul, float16": (jnp.matmul, [_numbers(n, 384, dtype=np.float16) for n in (256, 384)]),
        "matmul, bfloat16": (jnp.matmul, [_numbers(n, 384, dtype=dtypes.BFLOAT16) for n in (256, 384)]),
        "gather and scatter": (
            lambda x, i: grad(lambda x: (x[i] ** 2).sum())(x),
            [_numbers(7, 33), _numbers(500, dtype=np.int32)],
        ),
        "scatter, no repeats": (lambda x: x.at[jnp.arange(5) * 7 % 11].set(x[:5] + 1), [_numbers(11, 33)]),
        "short scans": (lambda x: x.cumsum(1), [_numbers(300, 5)]),
        "moments of columns": (lambda x: (x.mean(0) + 4, x.var(0)), [_numbers(4096, 64)]),
        "convolution": (_convolution, [_numbers(2, 8, 13, 13), _numbers(16, 8, 3, 3)]),
        "depthwise convolution": (_convolution, [_numbers(2, 32, 40, 40), _numbers(32, 1, 3, 3)]),
        "attention": (_attention_slopes, [_numbers(1, 20, 2, 8), _numbers(1, 70, 2, 8)]),
        "attention, one query": (_attention, [_numbers(1, 1, 2, 8), _numbers(1, 70, 2, 8)]),
        "totals of all pairs": (lambda x: _distances(x).max(1), [_numbers(800, 3)]),
        "all pairs": (_distances, [_numbers(730, 20)]),
        "sort, short rows": (jnp.argsort, [_numbers(9, 100)]),
        "sort, by merging": (jnp.argsort, [_numbers(20_000)]),
        "sort, by digits": (jnp.argsort, [_numbers(270_000, dtype=np.int8)]),
        "median": (lambda x: jnp.median(x, 1), [_numbers(3, 1001)]),
        "Fourier transform": (lambda x: jnp.fft.fft(x) + 500, [_numbers(3, 120)]),
        "tiny matrices": (lambda x: jnp.linalg.det(x + 9 * jnp.eye(4)), [_numbers(50, 4, 4)]),
        "large matrices": (_large_matrices, [_numbers(66, 66)]),
        "a kernel in pieces": (_user_kernel, [_numbers(600)]),
        "a loop in one kernel": (_recurrence, [_numbers(300, dtype=np.int32)]),
        "random bits": (lambda: random.bits(random.key(0), (100,)), []),
        "loops and branches": (_loops, [_numbers(5, 70)]),
    }
