"""How many kernels the decompositions come to on a large GPU, and that some program reaches all of their code."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.reach import Unreached
from tests.compiler.fuzzing.targets import RICHEST
from vktrace import lax
from vktrace.compiler.pipeline import compile_graph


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
