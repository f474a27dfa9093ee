"""Options that the table's rows cannot vary: trapezoid's widths, padded sets and einsum's order."""

import jax
import numpy as np
import opt_einsum
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.parity import NUMPY, assert_trees_close, between, normal

Y = normal(4, 4, 4)


@pytest.fixture(autouse=True)
def on_numpy():
    with vktrace.default_device(NUMPY):
        yield


@pytest.mark.parametrize("axis", [0, 1, 2, -2])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_trapezoid_broadcasts_widths_as_numpy_does(axis, rank):
    dx = between(1, 2, *np.diff(Y, axis=axis).shape[-rank:])
    assert_trees_close(jnp.trapezoid(Y, dx=dx, axis=axis), np.trapezoid(Y, dx=dx, axis=axis))


@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4,), 0), ((4, 4, 4), 1), ((4, 1, 1), 0), ((4, 4), -2), ((4, 4), -1), ((2, 4, 4, 4), -3)],
)
def test_trapezoid_takes_points_on_any_axis(shape, axis):
    x = normal(*shape)
    assert_trees_close(jnp.trapezoid(Y, x, axis=axis), np.trapezoid(Y, x, axis=axis))


def test_trapezoid_refuses_points_of_another_length():
    with pytest.raises(vktrace.VktraceError, match="a point for each"):
        jnp.trapezoid(Y, normal(3))


@pytest.mark.parametrize("other", [[9, 5, 7, 7], [1, 2], [4, 7, 9]])
@pytest.mark.parametrize("options", [{"size": 1}, {"size": 5}, {"size": 5, "fill_value": -1}])
def test_sets_are_padded_as_in_jax(other, options):
    def sets(m, x, y):
        plain = [function(x, y, **options) for function in (m.union1d, m.setdiff1d, m.setxor1d)]
        return (
            plain,
            m.intersect1d(x, y, return_indices=True, **options),
            m.unique(y, True, True, True, **options),
        )

    x, y = np.array([7, 4, 7, 9], np.int32), np.array(other, np.int32)
    assert_trees_close(sets(jnp, x, y), sets(jax.numpy, x, y))


def test_an_intersection_with_nothing_pads_with_the_lengths():
    found = jnp.intersect1d(jnp.arange(3), jnp.arange(0), return_indices=True, size=2)
    assert [x.tolist() for x in found] == [[0, 0], [3, 3], [0, 0]]


NETWORK = "ab,bcd,ce,df,efg,gh,ha->"
LENGTHS = dict(zip("abcdefgh", [2, 9, 3, 7, 5, 2, 8, 4], strict=True))
FACTORS = [between(0, 1, *map(LENGTHS.get, term)) for term in NETWORK[:-2].split(",")]


@pytest.mark.parametrize(
    "optimize",
    [True, False, "auto", "greedy", "dp", "branch-2", opt_einsum.DynamicProgramming(minimize="size")],
)
def test_einsum_takes_the_order_that_jax_takes(optimize):
    path = jnp.einsum_path(NETWORK, *FACTORS, optimize=optimize)[0]
    assert path == list(jax.numpy.einsum_path(NETWORK, *FACTORS, optimize=optimize)[0])
    for option in (optimize, path):
        assert_trees_close(jnp.einsum(NETWORK, *FACTORS, optimize=option), np.einsum(NETWORK, *FACTORS))


@pytest.mark.parametrize("optimize", ["auto", "optimal", "greedy", "dp"])
@pytest.mark.parametrize("subscripts", ["i,j,k->ijk", ",ii,...i->...", "ij,kl,j->", "iz,zj,j->i", ",,->"])
def test_every_search_copes_with_odd_operands(subscripts, optimize):
    terms = subscripts.partition("->")[0].replace("...", "x").split(",")
    operands = [normal(*(0 if label == "z" else 3 for label in term)) for term in terms]
    assert_trees_close(jnp.einsum(subscripts, *operands, optimize=optimize), np.einsum(subscripts, *operands))


def test_a_long_chain_finds_an_order():
    matrices = [np.roll(np.eye(3, dtype=np.float32), n, 0) for n in range(60)]
    assert_trees_close(jnp.linalg.multi_dot(matrices), np.linalg.multi_dot(matrices))


def test_an_unknown_search_is_named():
    with pytest.raises(vktrace.VktraceError, match="optimize='best'"):
        jnp.einsum("i,i", normal(2), normal(2), optimize="best")
