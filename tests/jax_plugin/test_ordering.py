"""JAX's own spellings of selections and of associative scans."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.jax_plugin.both_ways import assert_agrees, from_jax, shaped, templates


@pytest.mark.parametrize(
    "function",
    [
        lambda x: lax.top_k(x, 10),
        lambda x: lax.approx_min_k(x, 10),
        lambda x: jnp.argpartition(x, 20)[:, :20],
        lambda x: jnp.nanpercentile(x, jnp.array([5, 50]), axis=1),
        jax.grad(lambda x: jnp.median(x, 1).sum()),
        jax.grad(lambda x: jnp.sort(x)[:, -10:].sum()),
    ],
)
def test_no_long_row_is_sorted_whole(rng, function):
    assert not {"radix_counts", "merge"} & set(templates(from_jax(function, shaped(64, 50_000))))
    assert_agrees(function, rng.standard_normal((3, 100), np.float32))


def recurrence(a, x, **options):
    return lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, x), **options)[1]


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, x: recurrence(a, x, axis=1, reverse=True), [(2, 21, 1), (2, 21, 3)]),
        (lambda a, x: jax.vmap(lambda x: recurrence(jnp.broadcast_to(a, x.shape), x))(x), [(3,), (4, 16, 3)]),
        (jax.vmap(lambda a, x: recurrence(1 - a, a * x), 1), [(18, 4, 3)] * 2),
    ],
)
def test_an_unrolled_recurrence_and_its_gradient_are_two_scans(rng, function, shapes):
    gradient = jax.value_and_grad(lambda a, x: jnp.tanh(function(a, x)).sum(), (0, 1))
    program = from_jax(gradient, *(shaped(*shape) for shape in shapes))
    assert templates(program)["scan"] == 2
    assert program.dispatch_count <= 8
    assert_agrees(gradient, *(rng.random(shape, np.float32) for shape in shapes))


def test_a_tree_of_an_operator_that_is_not_associative_stays(rng):
    def tree(a, x):
        return lax.associative_scan(lambda p, q: (p[0] + q[0], q[0] * p[1] + q[1]), (a, x))[1]

    assert "scan" not in templates(from_jax(tree, shaped(16), shaped(16)))
    assert_agrees(tree, *rng.random((2, 16), np.float32))
