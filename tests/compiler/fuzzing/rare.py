"""Programs for the compiler's rarest paths, which random graphs of a checkable size all but never take."""

from dataclasses import replace
from functools import partial

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing import (
    loop_nests,
    ordering,
    recurrences,
    scientific,
    solvers,
    stretching,
    tensorfloat32,
    training,
)
from tests.compiler.fuzzing.foreign import unrecognised
from vktrace import lax, nn
from vktrace.compiler.device_model import H100
from vktrace.compiler.templates.matmul import tiles
from vktrace.compiler.templates.matmul.problem import Problem

F16, F32 = np.float16, np.float32
SQUARE = (272, 272)


def _loop(step):
    return lambda *carry: lax.scan(lambda carry, _: (step(*carry), None), carry, length=9)[0]


def _shuffled(x):
    for rows in (6, 10, 14) * 3:
        x = x.reshape(rows, -1).T
    return x


def _uniform_attention(v):
    return nn.dot_product_attention(v * 0, v * 0, v)


@vktrace.custom_jvp
def _from_minus_infinity(peak):
    return jnp.maximum(-np.inf, peak)


@_from_minus_infinity.defjvp
def _shared_at_ties(primals, tangents):
    """As JAX 0.11 spells it."""
    (peak,), (tangent,) = primals, tangents
    return peak, tangent * jnp.where(peak > -np.inf, 1.0, jnp.where(peak == -np.inf, 0.5, 0.0))


def _differentiated_elsewhere(q, k, v):
    def attend(q, k, v):
        scores = q @ k.T
        powers = jnp.exp(scores - _from_minus_infinity(scores.max(-1, keepdims=True)))
        return powers / powers.sum(-1, keepdims=True) @ v

    with unrecognised():
        return vktrace.vjp(attend, q * 0, k, v)[1](q)


def _window_sums(x):
    return lax.reduce_window(x, 0.0, lax.add, (1, 7, 7, 1), (1, 1, 1, 1), "VALID")


def _convolve(x, w, **options):
    return lax.conv_general_dilated(x, w, (1, 1), [(1, 1)] * 2, **options)


def _shuffled_between_convolutions(x, w):
    return _convolve(_convolve(x, w)[np.array([2, 0, 0, 1])], w)


def _channels_shuffled_between_convolutions(x, w):
    return _convolve(_convolve(x, w)[np.array([[2], [0]]), np.arange(8)[::-1] // 2], w)


def _summed_and_overwritten(x, w):
    x = x @ w
    y = (x - x.max(1, keepdims=True)) @ w
    return lax.dynamic_update_slice(x, y[:, :3], (0, 1)) @ w


def _summed_twice(x, y, w):
    return (x - x.max(1, keepdims=True)) @ w + (y - y.min(1, keepdims=True))[:, :48]


def _masked_in_a_branch(x):
    mask = jnp.arange(40)[:, None] > jnp.arange(40)
    return lax.cond(x[0, 0] > 0, lambda: jnp.where(mask, x, 0) @ x, lambda: x @ x)


def _nest(x):
    inner = _loop(lambda x: (x[::-1] + x % 2,))
    return _loop(lambda x: (inner(x)[0] % 5,))(x)


def _causal_attention(v):
    scores = jnp.where(np.tri(32, dtype=bool) & (np.arange(32) == 0), (v * 0) @ v.T, -np.inf)
    return nn.softmax(scores) @ v


def _long_formula_transposed(x):
    x = x.T
    for number in range(40):
        x = abs(x - number)
    return x


def _softmax_without_values(q, k):
    return nn.softmax((q * 0) @ k.T).T @ q


def _powers_without_a_total(q, k):
    scores = (q * 0) @ k.T
    return jnp.exp(scores - scores.max(-1, keepdims=True)).T @ q


def _last_tile(target):
    problem = Problem(1, *SQUARE, SQUARE[0], np.dtype(F32), "highest")
    return replace(target, tuned=((problem, tiles.ranked(problem, target)[-1]),))


def _with(**changes):
    return lambda target: replace(target, **changes)


_NEVER_THIN = replace(H100, most_thin_flops=0)
_NV2 = _with(preferred_matmul="nv2", model=_NEVER_THIN)
_IN_PHASES = _with(model=replace(H100, least_phased_multiplications=0))
_IN_PIECES = _with(cores=1, model=replace(H100, submission_flops_per_core=1e6, submission_bytes_per_core=4e5))
_SKIPPING = _with(model=replace(H100, least_queries_to_skip=0, least_keys_to_skip=0))
_FEW_REGISTERS = replace(H100, usual_totals=16)
_COSTLY = _with(model=replace(H100, bytes_per_addition=1e5, most_row_elements=8, invocations_per_core=128))

# (function, the arguments' shapes, their dtypes, how the target changes). All results are exact.
PROGRAMS = [
    *ordering.PROGRAMS,
    *stretching.PROGRAMS,
    (_loop(lambda *xs: tuple(x + 1 for x in xs)), [(4,)] * 24, [F32] * 24, _with()),
    (_loop(lambda x, y: (x + y, y - 1)), [(2000,)] * 2, [F32] * 2, _with(shared_bytes=16 << 10)),
    (lambda x: (y := x * x + x, y.sum(1)), [(3, 2000)], [F32], _COSTLY),
    (lambda x: x[:, :250].reshape(200, 330).T + 1, [(264, 256)], [F32], _with()),
    (_shuffled, [(210,)], [F32], _with()),
    (lambda a, b: a.astype(F16) @ b, [SQUARE] * 2, [np.int8, F16], _with()),
    (lambda a, b: a[::2, ::2] @ b, [(544, 544), (272, 120)], [F16] * 2, _NV2),
    (lambda a, b: jnp.maximum(a @ b, 0), [(128, 128)] * 2, [F16] * 2, _NV2),
    (lambda a, b: jnp.pad(a, 200).at[3:275, :272].set(a @ b), [SQUARE] * 2, [F16] * 2, _NV2),
    (lambda a, b: a @ b, [SQUARE] * 2, [F32] * 2, _last_tile),
    (_uniform_attention, [(1, 32, 1, 128)], [F16], _with(workgroup_matrices=False, model=_FEW_REGISTERS)),
    (_differentiated_elsewhere, [(32, 8)] * 3, [F32] * 3, _with()),
    (_window_sums, [(2, 30, 30, 64)], [F32], _with(cores=1, model=replace(H100, invocations_per_core=128))),
    (partial(_convolve, lhs_dilation=(3, 1)), [(2, 8, 5, 5), (8, 8, 2, 3)], [F32] * 2, _IN_PHASES),
    (_shuffled_between_convolutions, [(3, 8, 5, 5), (8, 8, 3, 3)], [F32] * 2, _with()),
    (_channels_shuffled_between_convolutions, [(3, 8, 5, 5), (8, 8, 3, 3)], [F32] * 2, _with()),
    (_summed_and_overwritten, [(2, 32), (32, 32)], [F32] * 2, _with()),
    (_summed_twice, [(2, 64), (2, 64), (64, 48)], [F32] * 3, _with()),
    (lambda x, w: (x - x.max(1, keepdims=True)) @ w, [(2, 64), (64, 300)], [F32] * 2, _with(cores=1)),
    (_masked_in_a_branch, [(40, 40)], [F32], _with()),
    (_nest, [(40,)], [F32], _with(model=replace(H100, dispatch_time=0, cache_miss_factor=1e9))),
    (_causal_attention, [(32, 8)], [F32], _SKIPPING),
    (_long_formula_transposed, [(256, 256)], [F32], _with()),
    (lambda x, at, y: x.at[at].set(y), [(30,), (5,), (5,)], [F32, np.int32, F32], _with()),
    (_softmax_without_values, [(32, 8)] * 2, [F32] * 2, _with()),
    (_powers_without_a_total, [(32, 8)] * 2, [F32] * 2, _with()),
    (lambda a, b: a @ b, [SQUARE] * 2, [F32] * 2, _IN_PIECES),
    (lambda table, at: table[at], [(1 << 20,), (2048,)], [F32, np.int32], _IN_PIECES),
    *recurrences.PROGRAMS,
    *loop_nests.PROGRAMS,
    *training.PROGRAMS,
    *tensorfloat32.PROGRAMS,
    *solvers.PROGRAMS,
    *scientific.PROGRAMS,
    (lambda x, at: x.at[jnp.arange(3), at].add(x[0, :3]), [(3, 1100), (3,)], [F32, np.int32], _with()),
    (lambda x: (x + 1, jnp.asarray(np.arange(50) % 7)), [(3,)], [F32], _with()),
]
