"""Each view's index rule and transpose agree with its NumPy meaning."""

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace.core.primitive import PRIMITIVES
from vktrace.ops.view_family import View, axes_of_view, view

PICKS = np.int32([[2, 0], [-1, 7]])
# For an operand of the shape (3, 1, 8): the other operands, and the attributes.
USES = {
    "reshape": ((), {"shape": (4, 6)}),
    "transpose": ((), {"order": (2, 0, 1)}),
    "broadcast": ((), {"shape": (3, 5, 8)}),
    "slice": ((), {"starts": (1, 0, 1), "stops": (3, 1, 8), "strides": (1, 1, 3)}),
    "reverse": ((), {"axes": (0, 2)}),
    "pad": ((), {"padding": ((1, -1, 1), (0, 2, 0), (-2, 3, 2)), "fill": 0}),
    "windows": ((), {"axis": 2, "size": 3, "stride": 2, "dilation": 2}),
    "gather": ((PICKS.clip(0, 2),), {}),
    "dynamic_slice": (tuple(np.int32([9, 0, -4])), {"shape": (2, 1, 5)}),
    "rotate": ((), {"axis": 2, "distance": 3}),
    "after": ((PICKS,), {}),
}


def test_every_view_has_a_use():
    ours = {
        name
        for name, primitive in PRIMITIVES.items()
        if isinstance(primitive, View) and primitive.infer.__module__.startswith("vktrace.")
    }
    assert ours == set(USES)


@pytest.mark.parametrize("name", USES)
def test_a_view_is_read_in_place_and_transposed(rng, name):
    shown, (others, params) = PRIMITIVES[name], USES[name]
    x = rng.integers(-9, 9, (3, 1, 8)).astype(np.float32)
    doubled = vktrace.jit(lambda x, *others: shown(x, *others, **params) * 2)
    expected = shown.numpy(x, *others, **params)
    np.testing.assert_array_equal(doubled(x, *others), expected * 2)
    assert doubled.lower(x, *others).dispatch_count == 1

    weights = rng.integers(-9, 9, expected.shape).astype(np.float32)
    units = np.eye(x.size, dtype=np.float32).reshape(-1, *x.shape)
    slopes = [np.sum(shown.numpy(unit, *others, **params) * weights) for unit in units]
    gradient = vktrace.grad(lambda x: (shown(x, *others, **params) * weights).sum())(x)
    np.testing.assert_array_equal(gradient, np.reshape(slopes, x.shape))


def test_a_new_view_may_have_a_filler_and_fixed_positions():
    first_row_backwards = view(
        "first_row_backwards",
        infer=lambda x, fill: x.with_shape((5,)),
        numpy=lambda x, fill: np.append(x[0, ::-1], fill),
        locate=lambda guide, at, x, fill: [0, guide.confine(3 - at[0], 4)],
        transpose=None,
    )
    both = vktrace.jit(lambda x: [first_row_backwards(y, fill=7) for y in (x, jnp.ones_like(x))])
    np.testing.assert_array_equal(both(np.arange(8).reshape(2, 4)), [[3, 2, 1, 0, 7], [1, 1, 1, 1, 7]])


@pytest.mark.parametrize(
    ("name", "axes"),
    [("transpose", {0: 1, 1: 2, 2: 0}), ("pad", {0: 0, 1: 1, 2: 2}), ("gather", {1: 2, 2: 3})],
)
def test_the_index_rule_shows_where_axes_go(name, axes):
    others, params = USES[name]
    graph = vktrace.make_graph(lambda x: PRIMITIVES[name](x, *others, **params))(np.zeros((3, 1, 8)))
    assert axes_of_view(graph.nodes[-1]) == axes
