"""The form of the traced graphs, which decides their speed."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp


def nodes(function, *shapes):
    return vktrace.make_graph(function)(
        *(vktrace.ShapeDtypeStruct(shape, np.float32) for shape in shapes)
    ).nodes


def products(function, *shapes):
    found = [node for node in nodes(function, *shapes) if node.primitive.name == "matmul"]
    return [tuple(value.type.shape for value in node.inputs) for node in found]


@pytest.mark.parametrize(
    "make",
    [
        lambda: jnp.eye(999),
        lambda: jnp.tril(jnp.ones((999, 999))),
        lambda: jnp.arange(3, 9999, 2),
        lambda: jnp.linspace(0, 1, 9999),
        lambda: jnp.indices((99, 99)),
        lambda: jnp.triu_indices(99),
    ],
)
def test_patterns_are_formulas_and_not_constants(make):
    assert {node.outputs[0].type.size for node in nodes(make) if node.primitive.name == "constant"} <= {1}


def test_a_shared_matrix_meets_the_batch_as_rows():
    assert products(jnp.matmul, (7, 3, 4), (4, 5)) == [((21, 4), (4, 5))]
    assert products(jnp.matmul, (2, 7, 3, 4), (2, 1, 4, 5)) == [((2, 21, 4), (2, 4, 5))]


def test_einsum_contracts_the_vector_first():
    found = products(lambda *xs: jnp.einsum("ij,jk,k->i", *xs), (99, 99), (99, 99), (99,))
    assert [1 in (left[0], right[1]) for left, right in found] == [True, True]


def test_a_small_integer_power_multiplies():
    assert [node.primitive.name for node in nodes(lambda x: x**4, (3,))] == ["multiply", "multiply"]


@pytest.mark.parametrize(
    "search", [jnp.searchsorted, jnp.isin, jnp.digitize, lambda x, y: jnp.interp(x, y, y)]
)
def test_searching_is_not_quadratic(search):
    assert max(node.outputs[0].type.size for node in nodes(search, (5000,), (5000,))) == 5000
