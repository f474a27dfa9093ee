"""Programs for the compiler's rarest paths, which random graphs of a checkable size all but never take."""

from dataclasses import replace

import numpy as np

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing import (
    loop_nests,
    ordering,
    recurrences,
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


def _last_tile(target):
    problem = Problem(1, *SQUARE, SQUARE[0], np.dtype(F32), "highest")
    return replace(target, tuned=((problem, tiles.ranked(problem, target)[-1]),))


def _with(**changes):
    return lambda target: replace(target, **changes)


_NV2 = _with(preferred_matmul="nv2")
_NEVER_THIN = replace(H100, most_thin_flops=0)
_FEW_REGISTERS = replace(H100, most_totals_of_plain_devices=16)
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
    (
        lambda a, b: a[::2, ::2] @ b,
        [(544, 544), (272, 120)],
        [F16] * 2,
        _with(preferred_matmul="nv2", model=_NEVER_THIN),
    ),
    (lambda a, b: jnp.pad(a, 200).at[3:275, :272].set(a @ b), [SQUARE] * 2, [F16] * 2, _NV2),
    (lambda a, b: a @ b, [SQUARE] * 2, [F32] * 2, _last_tile),
    (_uniform_attention, [(1, 32, 1, 128)], [F16], _with(workgroup_matrices=False, model=_FEW_REGISTERS)),
    (_differentiated_elsewhere, [(32, 8)] * 3, [F32] * 3, _with()),
    (_window_sums, [(2, 30, 30, 64)], [F32], _with(cores=1, model=replace(H100, invocations_per_core=128))),
    *recurrences.PROGRAMS,
    *loop_nests.PROGRAMS,
    *training.PROGRAMS,
    *tensorfloat32.PROGRAMS,
    *solvers.PROGRAMS,
]
