"""Derivatives, `vmap` and control flow with complex values, against JAX."""

import numpy as np
import pytest

from tests import parity
from tests.parity import Row, normal
from vktrace import numpy as jnp
from vktrace.testing import check_grads

Z, W = ((normal(3, 4) + 1j * normal(3, 4)).astype(np.complex64) for _ in "zw")
X = normal(3, 4)


def twisted(m, z):
    """It is not holomorphic."""
    return m.numpy.sin(z) * z.conj() + abs(z)


def derivatives(m, z, w, x):
    def cubed(z):
        return z[::-1] * z * z

    return [
        m.grad(lambda z, x: abs(twisted(m, z * x)).sum(), (0, 1))(z, x),
        m.grad(lambda z: cubed(z).sum(), holomorphic=True)(z),
        m.jvp(lambda z: twisted(m, z), (z,), (w,)),
        m.vjp(lambda z: twisted(m, z), z)[1](w),
        m.vjp(lambda x: m.numpy.exp(1j * x), x)[1](w),
        m.jacfwd(cubed, holomorphic=True)(z[0]),
        m.jacrev(cubed, holomorphic=True)(z[0]),
        m.jacfwd(lambda x: m.numpy.exp(1j * x))(x[0]),
        m.jacrev(m.numpy.angle)(z[0]),
        m.vmap(m.grad(lambda z: m.numpy.vdot(z, z * w[0]).imag))(z),
    ]


def control_flow(m, z, w, x):
    lax = m.lax

    def paths(z):
        carry, seen = lax.scan(lambda c, row: (c.conj() * c * row / 4, c), z[0], w)
        chosen = m.vmap(lambda p, z: lax.cond(p > 0, lambda z: z.conj(), lambda z: 1j * z, z))(x[:, 0], z)
        long = z.ravel()[:5]
        linear = lax.associative_scan(lambda a, b: (a[0] * b[0], b[0] * a[1] + b[1]), (long, long.conj()))[1]
        return carry, seen, chosen, linear

    def grown(z):
        return lax.while_loop(lambda c: abs(c).max() < 9, lambda c: c * (1.5 + 1j), z)

    return paths(z), m.grad(lambda z: sum((y * y).imag.sum() for y in paths(z)))(z), m.jvp(grown, (z,), (w,))


@pytest.mark.parametrize("function", [derivatives, control_flow])
def test_matches_jax(function):
    parity.check_against_jax(Row(function.__name__, function, (Z, W, X), tolerance=1e-4))


def test_functions_that_conjugate_or_take_parts_have_their_derivatives():
    def parts(z, w):
        return [
            *(
                jnp.var(z),
                jnp.std(z, 1),
                jnp.cov(z),
                jnp.corrcoef(z, w)[0, 1:],
                jnp.angle(z),
                jnp.logaddexp(z, w),
            ),
            *(jnp.vecdot(z, w), jnp.vecmat(z[:, 0], w), jnp.correlate(z[0], w[0], "full"), jnp.nan_to_num(z)),
            *(jnp.sort(z), z.prod(), jnp.cumprod(z), z.max(), z.at[0].multiply(w[1]), z**w, z / w),
        ]

    check_grads(parts, (Z, W))
