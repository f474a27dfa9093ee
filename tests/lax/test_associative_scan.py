"""`associative_scan` as one primitive, against a loop over the same operator."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.compiler.lowering import f32, lower
from vktrace import lax, tree
from vktrace.core import reference


def decay(earlier, later):
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


def affine(earlier, later):
    return later[0] @ earlier[0], jnp.einsum("...ij,...j->...i", later[0], earlier[1]) + later[1]


def restarting(earlier, later):
    return jnp.maximum(earlier[0], later[0]), jnp.where(
        later[0][:, None] > 0.5, later[1], earlier[1] + later[1]
    )


def large_matrices(earlier, later):
    return (earlier[0] @ later[0],)


def rolling(earlier, later):
    """Its columns are no batch, though all shapes would allow that."""
    return (earlier[0] + later[0], earlier[1] + later[1] + earlier[0] * later[0][:, ::-1])


# (operator, shapes, axis, whether it has a kernel)
CASES = [
    (decay, [(2, 9, 1), (2, 9, 3)], 1, True),
    (affine, [(2, 7, 2, 2), (2, 7, 2)], 1, True),
    (restarting, [(9,), (9, 60)], 0, True),
    (rolling, [(6, 3)] * 2, 0, True),
    (rolling, [(6, 30)] * 2, 0, False),
    (large_matrices, [(6, 8, 8)], 0, False),
]


def one_at_a_time(operator, xs, reverse, axis):
    order = range(xs[0].shape[axis])[:: -1 if reverse else 1]
    totals = []
    for position in order:
        x = tuple(lax.slice_in_dim(x, position, position + 1, axis=axis) for x in xs)
        totals.append(operator(totals[-1], x) if totals else x)
    return tuple(jnp.concatenate(parts[:: -1 if reverse else 1], axis) for parts in zip(*totals, strict=True))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("operator", "shapes", "axis", "has_kernel"), CASES)
def test_totals_and_their_derivatives(rng, operator, shapes, axis, has_kernel, reverse):
    xs = [rng.uniform(-0.7, 0.7, shape).astype(np.float32) for shape in shapes]

    def graph_with(scan):
        def totals(*xs):
            return scan(operator, xs, reverse, axis)

        return vktrace.make_graph(lambda *xs: (vktrace.jvp(totals, xs, xs), vktrace.vjp(totals, *xs)[1](xs)))(
            *xs
        )

    graph = graph_with(lax.associative_scan)
    assert any(node.primitive.name == "associative_scan" for node in graph.nodes) == has_kernel
    found = vktrace.jit(graph)(*xs) if reverse and has_kernel else reference.evaluate(graph, xs)
    for x, y in zip(tree.leaves(found), reference.evaluate(graph_with(one_at_a_time), xs), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_gradient_under_vmap_takes_two_kernels(axis):
    def loss(a, x):
        return jnp.sum(lax.associative_scan(decay, (vktrace.nn.sigmoid(a), x), axis=axis)[1] ** 2)

    assert lower(vktrace.vmap(vktrace.grad(loss, (0, 1))), *[f32(64, 512, 512)] * 2).dispatch_count == 2


def test_a_scan_that_is_linear_in_one_operand_can_be_transposed():
    halves, ones = jnp.full(6, 0.5), jnp.ones(6)
    transposed = vktrace.linear_transpose(lambda x: lax.associative_scan(decay, (halves, x))[1], ones)
    np.testing.assert_allclose(transposed(ones)[0], 2 - 0.5 ** np.arange(5, -1, -1))


def test_an_operator_keeps_its_custom_derivative():
    @vktrace.custom_jvp
    def add(x, y):
        return x + y

    add.defjvp(lambda primals, tangents: (add(*primals), 0 * tangents[0]))
    slopes = vktrace.grad(lambda x: lax.associative_scan(add, x)[-1])(jnp.ones(8))
    np.testing.assert_array_equal(slopes, 0)


@pytest.mark.parametrize("shape", [(100_003,), (700, 37), (3, 17)])
def test_long_running_sums(rng, shape):
    x = rng.integers(-9, 9, shape, dtype=np.int32)
    for axis in range(x.ndim):
        np.testing.assert_array_equal(jnp.cumsum(x, axis), x.cumsum(axis))
