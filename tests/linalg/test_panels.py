"""The kernels for the panels of large matrices, on the device."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
import scipy.linalg

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.targets import RICHEST
from tests.linalg import hard
from tests.linalg.hard import PROBLEMS, assert_near_lapack
from tests.linalg.test_plans import kernels
from vktrace import lax
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.program import Barrier, Repeat
from vktrace.core import options
from vktrace.scipy.linalg import lu_factor, solve_triangular


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("cholesky", np.float32, (135, 135)),
        ("cholesky", np.float64, (67, 67)),
        ("solve_triangular", np.float32, (70, 131)),
        ("solve_triangular", np.float64, (66, 1)),
        ("eigh", np.float64, (67, 67)),
        ("lu", np.float32, (1100, 21)),
        ("lu", np.float32, (9, 70)),
        ("lu", np.float64, (67, 35)),
    ],
    ids=str,
)
def test_against_lapack(name, dtype, shape, rng):
    make, function, *_ = PROBLEMS[name]
    operands = make(rng, np.dtype(dtype), *shape)
    with options.overridden("jax_enable_x64", True):
        results = [np.asarray(x) for x in vktrace.jit(function)(*operands)]
    assert_near_lapack(name, operands, results)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_ties_and_empty_columns_pivot_as_in_lapack(rng):
    a = np.tril(rng.choice(np.float32([-2, 0, 1, 2]), (600, 8)))
    a[:, [1, 2, 3, 5, 6]] = 0
    for ours, theirs in zip(vktrace.jit(lu_factor)(a), scipy.linalg.lu_factor(a), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_the_other_triangle_is_not_read_and_an_indefinite_matrix_spoils_only_itself(rng):
    a = hard.hermitian(rng, np.dtype(np.float32), 66, is_definite=True)[[0, 0]]
    a[1, 3, 3] = -1
    spoilt = np.where(np.tri(66, dtype=bool), a, np.float32("nan"))

    def both(a):
        return lax.linalg.cholesky(a, symmetrize_input=False), solve_triangular(a[0], a[0, :, 0], lower=True)

    factors, unit = map(np.asarray, vktrace.jit(both)(spoilt))
    np.testing.assert_allclose(factors[0] @ factors[0].T, a[0], atol=1e-5 * abs(a[0]).max())
    np.testing.assert_array_equal(np.isnan(factors[1]), np.tri(66))
    np.testing.assert_allclose(unit, np.eye(66)[0], atol=1e-5)


def test_a_large_matrix_takes_no_dispatch_for_a_single_column():
    found = kernels(jnp.linalg.solve, (256, 256), (256, 3))
    assert (found.count("lu"), found.count("substitute"), found.count("loop")) == (4, 12, 0)
    assert kernels(jnp.linalg.cholesky, (256, 256)).count("cholesky") == 4


def test_a_step_towards_three_diagonals_is_one_kernel_between_barriers():
    graph = vktrace.make_graph(jnp.linalg.eigvalsh)(vktrace.ShapeDtypeStruct((256, 256), np.float32))
    loop = next(step for step in compile_graph(graph, RICHEST).steps if isinstance(step, Repeat))
    names = ["barrier" if isinstance(step, Barrier) else step.kernel.name for step in loop.body]
    assert loop.count * names.count("barrier") == loop.count * names.count("tridiagonal") == 256


def test_three_diagonals_of_more_columns_than_a_workgroup_loads_at_once(device, rng):
    threads = max(16, device.target.subgroup_size or 0)
    a = hard.hermitian(rng, np.dtype(np.float32), 4 * threads + 11)[:1]
    few = replace(device.target, model=replace(device.target.model, usual_workgroup=threads, usual_totals=32))
    with contextlib.closing(device.sibling(few)) as own:
        results = vktrace.jit(jnp.linalg.eigh, device=own)(a)
        assert_near_lapack("eigh", [a], [np.asarray(x) for x in results])
