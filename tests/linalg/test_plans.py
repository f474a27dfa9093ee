"""How many kernels the decompositions come to on a large GPU, and that all their code is reached."""

from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.reach import LINALG_PASSES, Unreached
from tests.compiler.fuzzing.targets import RICHEST
from tests.linalg.test_decompositions import by_the_algorithms
from vktrace import lax
from vktrace.compiler.passes.algorithms import with_algorithms
from vktrace.compiler.passes.linalg import tiny
from vktrace.compiler.pipeline import compile_graph
from vktrace.core import options
from vktrace.scipy.linalg import lu_factor, solve_triangular


def kernels(function, *shapes, dtype=np.float32):
    graph = vktrace.make_graph(function)(*(vktrace.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    return [dispatch.kernel.name for dispatch in compile_graph(graph, RICHEST).dispatches]


@pytest.mark.parametrize(
    "function",
    [
        lambda a: jnp.tanh(jnp.linalg.solve(a + jnp.eye(4), 2 * a)),
        lambda a: jnp.linalg.inv(a * a) + 1,
        lambda a: jnp.linalg.cholesky(jnp.exp(a)) ** 2,
        lambda a: jnp.log(jnp.linalg.eigvalsh(a - 1)),
        lambda a: jnp.linalg.svd(a / 3),
    ],
)
def test_tiny_matrices_fuse_with_the_work_around_them(function):
    assert kernels(function, (5000, 4, 4)) == ["map"]


def test_a_tiny_solve_stays_inside_a_loops_kernel():
    def settle(a, x):
        return lax.fori_loop(0, 50, lambda _, x: jnp.linalg.solve(a + jnp.outer(x, x), x), x)

    found = kernels(vktrace.vmap(settle), (5000, 3, 3), (5000, 3))
    assert found.count("loop") == 1 and len(found) <= 2


def test_a_middle_size_is_eliminated_in_one_kernel():
    found = kernels(jnp.linalg.cholesky, (500, 48, 48))
    assert found.count("loop") == 1 and len(found) <= 4


def test_a_large_matrix_is_blocked_over_products():
    found = kernels(jnp.linalg.cholesky, (256, 256))
    assert sum(name.startswith("matmul") for name in found) == 3


def test_a_gradient_uses_the_factors_of_its_value_again():
    def loss(a, b):
        return jnp.linalg.solve(a, b).sum()

    one_lu_and_two_solves, with_two_more = 3, 5
    assert kernels(loss, (20, 20), (20,)).count("loop") == one_lu_and_two_solves
    assert kernels(vktrace.value_and_grad(loss), (20, 20), (20,)).count("loop") == with_two_more


def test_the_general_eigenproblem_calls_the_host(rng):
    a = rng.standard_normal((3, 5, 5), dtype=np.float32)
    a[1, 0, 0] = np.nan
    values, vectors = map(np.asarray, vktrace.jit(vktrace.vmap(lambda a: jnp.linalg.eig(2 * a)))(a))
    assert np.isnan(values[1]).all()
    np.testing.assert_allclose((2 * a @ vectors)[::2], (vectors * values[:, None])[::2], atol=1e-5)


def test_some_program_reaches_every_statement():
    def everything(a):
        square = a[:, :2, :2]
        results = [jnp.linalg.qr(a), jnp.linalg.svd(a), lu_factor(a), jnp.linalg.eig(square)]
        return results, lax.map(jnp.linalg.eigh, square), jnp.linalg.cholesky(square), jnp.linalg.inv(square)

    def wider_than_a_panel(a):
        return jnp.linalg.cholesky(a), jnp.linalg.inv(a), solve_triangular(a[:2, :2], a[:2])

    narrow = replace(RICHEST, shared_bytes=512)
    programs = [(everything, (2, 3, 2)), (everything, (2, 9, 20)), (everything, (2, 20, 9))]
    programs += [
        (lambda a: wider_than_a_panel(a * 1j), (20, 20)),
        (lambda a: jnp.linalg.eigh(a * 1j), (9, 9)),
        (jnp.linalg.svd, (0, 3)),
        (lax.linalg.lu, (3, 0)),
        (lambda a: jnp.linalg.qr(a, "raw"), (9, 20)),
    ]
    programs += [(lambda a: lax.fori_loop(0, 2, lambda _, x: jnp.fft.fft(x).real, a), (4,))]
    unreached = Unreached(LINALG_PASSES)
    with unreached.watching(), options.exact_dtypes():
        tiny._traced.cache_clear()
        for function, shape in programs:
            with_algorithms(vktrace.make_graph(function)(np.zeros(shape, np.float32)), narrow)
        kernels(lambda a: (jnp.linalg.svd(a), jnp.linalg.eigh(a)), (3, 3))
        kernels(lambda a: (wider_than_a_panel(a), jnp.linalg.eigh(a)), (66, 66))
        by_the_algorithms(wider_than_a_panel, np.eye(9, dtype=np.float32))
        by_the_algorithms(jnp.linalg.eigh, np.eye(12, dtype=np.float32))
        kernels(jnp.exp, (3,))
        vktrace.jit(lambda a: jnp.linalg.eigvals(a + 1))(np.eye(2, dtype=np.float32))
    assert not unreached, f"No program reached:\n{unreached}"
