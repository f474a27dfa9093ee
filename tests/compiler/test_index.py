"""The algebra of indices, against plain arithmetic on every value of their variables."""

import re

import hypothesis
import numpy as np
from hypothesis import strategies as st

from vktrace.compiler.index import Index, ravel, undo_permutation, unravel, variable

repeatable = hypothesis.settings(max_examples=300, deadline=None, derandomize=True, database=None)
numbers = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 12, 16, 24])
shapes = st.lists(st.integers(1, 6), min_size=1, max_size=4).map(tuple)
STEPS = {
    "+": lambda i, k, *_: i + k,
    "*": lambda i, k, *_: i * k,
    "/": lambda i, k, *_: i // k,
    "%": lambda i, k, *_: i % k,
    "r": lambda i, k, x, y, top: i * -1 + top,
    "x": lambda i, k, x, y, top: i + x * k,
    "y": lambda i, k, x, y, top: i * k + y,
    "d": lambda i, k, *_: i // k * k * 2 + i % k * 2,
}


def evaluated(index, **variables):
    """What the GLSL computes, in unsigned 32-bit arithmetic."""
    text = re.sub(r"(\d+)u", r"u(\1)", str(index)).replace("/", "//")
    names = {name: values.astype(np.uint32) for name, values in variables.items()}
    with np.errstate(over="ignore"):
        return eval(text, {"u": np.uint32, **names})


@repeatable
@hypothesis.given(numbers, numbers, st.lists(st.tuples(st.sampled_from(list(STEPS)), numbers), max_size=7))
def test_every_expression_has_its_plain_value_within_its_bounds(m, n, steps):
    xs, ys = np.meshgrid(np.arange(m), np.arange(n))
    x, y = variable("x", m), variable("y", n)
    index, plain = x * n + y, xs * n + ys
    for step, number in steps:
        top = int(plain.max())
        index, plain = STEPS[step](index, number, x, y, top), STEPS[step](plain, number, xs, ys, top)
        hypothesis.assume(index.high < 2**32)
        assert np.all(evaluated(index, x=xs, y=ys) == plain)
        assert index.low <= plain.min() and plain.max() <= index.high
    swapped = index.substitute({"x": x * -1 + (m - 1), "y": Index(n - 1)})
    assert np.all(evaluated(swapped, x=xs[0], y=ys[0]) == plain[-1, ::-1])


@repeatable
@hypothesis.given(shapes, st.randoms())
def test_a_transpose_matches_numpys_and_can_be_undone(shape, random):
    order, size = random.sample(range(len(shape)), len(shape)), int(np.prod(shape))
    flat, i = np.arange(size), variable("i", size)
    assert ravel(unravel(i, shape), shape) == i
    at = unravel(i, tuple(shape[axis] for axis in order))
    source = ravel([at[order.index(axis)] for axis in range(len(shape))], shape)
    expected = flat.reshape(shape).transpose(order).ravel()
    assert np.all(evaluated(source, i=flat) == expected)
    assert np.all(evaluated(undo_permutation(source, i, i), i=flat) == np.argsort(expected))


def test_what_is_no_permutation_cannot_be_undone():
    i = variable("i", 12)
    assert [undo_permutation(index, i, i) for index in (i % 4, i * 2, i + 1, i // 4 + i % 4)] == [None] * 4


def test_ranges_make_divisions_vanish():
    row, column = variable("row", 100), variable("column", 8)
    assert unravel(row * 8 + column, (100, 8)) == (row, column)
