"""The algorithms against LAPACK in the same precision. `pytest -rP` shows the errors."""

from dataclasses import replace

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.fuzzing.targets import RICHEST
from tests.linalg import hard
from tests.linalg.hard import PROBLEMS, assert_near_lapack
from vktrace.compiler.passes.algorithms import with_algorithms
from vktrace.core import options, reference

F32, F64, C64, C128 = map(np.dtype, ("float32", "float64", "complex64", "complex128"))
# Narrow panels put every seam between blocks within a small matrix.
NARROW = replace(RICHEST, model=replace(RICHEST.model, widest_panel=8))


@pytest.fixture(autouse=True)
def x64():
    with options.overridden("jax_enable_x64", True):
        yield


def by_the_algorithms(function, *operands, target=NARROW):
    """NumPy runs their steps, in the operands' own precision. That takes no compiling."""
    graph = vktrace.make_graph(function)(*operands)
    with options.exact_dtypes():
        return reference.evaluate(with_algorithms(graph, target), operands)


def shapes_for(name, orders, oblong):
    squares = [(n, 3 if name.startswith("solve") else n) for n in orders]
    return squares + (
        oblong if name in ("lu", "qr", "svd") else [(n, 9) for n in orders[2:4]] * (name == "solve")
    )


@pytest.mark.parametrize("dtype", [F32, C128], ids=str)
@pytest.mark.parametrize("name", PROBLEMS)
def test_on_both_sides_of_every_block(name, dtype, rng):
    make, function, *_ = PROBLEMS[name]
    for shape in shapes_for(
        name, [1, 2, 4, 5, 6, 7, 8, 9, 17, 25], [(3, 1), (2, 5), (6, 3), (20, 9), (9, 20)]
    ):
        operands = make(rng, dtype, *shape)
        assert_near_lapack(name, operands, by_the_algorithms(function, *operands))


ON_THE_DEVICE = [
    *((name, F32, order) for name in PROBLEMS for order in (3, 65)),
    *((name, F64, 4) for name in ("solve", "eigh")),
    *((name, C64, 2) for name in ("qr", "svd")),
    ("cholesky", C128, 9),
    ("solve", C64, 12),
    ("eigh", F64, 9),
]


@pytest.mark.parametrize(("name", "dtype", "order"), ON_THE_DEVICE, ids=str)
def test_on_the_device(name, dtype, order, rng):
    make, function, *_ = PROBLEMS[name]
    operands = make(rng, dtype, order, 3 if name.startswith("solve") else order)
    # The last two are spoilt, which the others must not notice.
    spoilt = [np.concatenate([x, x[:2]]) for x in operands]
    spoilt[0][-2:, -1, -1] = np.nan, -np.inf
    results = [np.asarray(x) for x in vktrace.jit(function)(*spoilt)]
    assert_near_lapack(name, operands, [x[:-2] for x in results])
    assert any(np.isnan(x[-2]).any() for x in results)


@pytest.mark.parametrize("name", ["eigh", "svd"])
@pytest.mark.parametrize("order", [2, 3, 4])
def test_a_fixed_number_of_sweeps_does_for_many_tiny_matrices(name, order, rng):
    for dtype in (F32, C128):
        a = hard.noise(rng, dtype, 3000, order, order) * 10 ** rng.uniform(-3, 0, (3000, order, order))
        a[:1000] = np.round(3 * rng.random((1000, order, order)))
        a = (a + hard.adjoint(a) if name == "eigh" else a).astype(dtype)
        errors = PROBLEMS[name][3](*map(hard.wide, [a, *by_the_algorithms(PROBLEMS[name][1], a)]))
        assert max(x.max() for x in errors.values()) < 10 * np.finfo(dtype).eps


@pytest.mark.parametrize("order", [3, 12])
def test_a_singular_or_indefinite_matrix_spoils_only_its_own_result(order, rng):
    a = hard.hermitian(rng, F32, order, is_definite=True)[:3]
    a[1, -1, :] = a[1, :, -1] = 0

    def both(a):
        return jnp.linalg.cholesky(a), jnp.linalg.inv(a), *jnp.linalg.slogdet(a)

    factor, inverse, sign, size = by_the_algorithms(both, a)
    np.testing.assert_array_equal(np.isnan(factor[1]), np.tri(order))
    assert not np.isfinite(inverse[1]).all() and (sign[1], size[1]) == (0, -np.inf)
    assert all(np.isfinite(x[::2]).all() for x in (factor, inverse, sign, size))


@pytest.mark.parametrize("order", [3, 12])
def test_a_diagonal_matrix_keeps_its_own_values_and_axes(order):
    values = np.arange(order, dtype=F32) // 2 + 1
    found, vectors = by_the_algorithms(jnp.linalg.eigh, np.diag(values))
    np.testing.assert_array_equal(found, values)
    np.testing.assert_allclose(vectors, np.eye(order), atol=1e-7)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (3, 0), (0, 3), (2, 0, 9)], ids=str)
def test_empty_matrices_and_batches(shape):
    def everything(module, a):
        results = [*module.qr(a, "complete"), *module.svd(a), module.pinv(a)]
        if shape[-1] == shape[-2]:
            results += [module.cholesky(a), module.inv(a), module.det(a), *module.eigh(a), *module.slogdet(a)]
        return results

    a = np.zeros(shape, F32)
    for ours, theirs in zip(
        vktrace.jit(lambda a: everything(jnp.linalg, a))(a), everything(np.linalg, a), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_empty_complex_results():
    values, inverses = vktrace.jit(lambda a: (jnp.linalg.eigvals(a), jnp.linalg.inv(a * 1j)))(
        np.zeros((0, 3, 3), F32)
    )
    np.testing.assert_array_equal(values, np.zeros((0, 3), C64), strict=True)
    np.testing.assert_array_equal(inverses, np.zeros((0, 3, 3), C64), strict=True)


def _halvings(a):
    return vktrace.lax.while_loop(lambda c: c[0] >= 1, lambda c: (c[0] / 2, c[1] + 1), (a[0, 0], 0))[1]


@pytest.mark.parametrize("measure", [lambda a: jnp.linalg.slogdet(a)[1], vktrace.jit(_halvings)])
@pytest.mark.parametrize(("start", "end"), [(6, 1.5), (0.5, 0.5)])
def test_a_loops_condition_may_hold_loops(measure, start, end):
    def shrink(a):
        return vktrace.lax.while_loop(lambda a: measure(a * 0.6) > 0, lambda a: a / 2, a)

    a = np.eye(7, dtype=F32)
    np.testing.assert_array_equal(vktrace.jit(shrink)(a * start), a * end)
