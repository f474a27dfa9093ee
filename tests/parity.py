"""Checks for table-driven tests: values against JAX, derivatives against differences, vmap against a loop."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

import vktrace
from vktrace.core import dtypes, reference
from vktrace.runtime.numpy_device import NumpyDevice

NUMPY = NumpyDevice()
_rng = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return _rng.standard_normal(shape).astype(dtype)


def between(low, high, *shape):
    return _rng.uniform(low, high, shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int32):
    return _rng.integers(low, high, shape).astype(dtype)


class Row(NamedTuple):
    """`function(library, *arrays)` runs with either `vktrace` or `jax` as the library."""

    name: str
    function: Callable
    arrays: tuple
    # Whether differences approximate its derivative at these arrays.
    smooth: bool = True
    tolerance: float = 2e-5

    def ours(self, *arrays):
        return self.function(vktrace, *arrays)


def calls_of(module):
    """Makes rows that call a function of `module`. Callables get the library, and arrays are traced."""

    def row(name, *args, smooth=True, tolerance=2e-5, **kwargs):
        given = {**dict(enumerate(args)), **kwargs}
        places = [place for place, x in given.items() if isinstance(x, np.ndarray)]

        def function(library, *arrays):
            values = {place: x(library) if _is_deferred(x) else x for place, x in given.items()}
            values.update(zip(places, arrays, strict=True))
            positional = [values.pop(number) for number in range(len(args))]
            return getattr(module(library), name)(*positional, **values)

        return Row(name, function, tuple(given[place] for place in places), smooth, tolerance)

    return row


def _is_deferred(x):
    return callable(x) and not isinstance(x, type)


def ids(rows):
    return [row.name for row in rows]


def assert_trees_close(actual, expected, tolerance=2e-5):
    actual, expected = vktrace.tree.leaves(actual), vktrace.tree.leaves(expected)
    for ours, theirs in zip(map(np.asarray, actual), map(np.asarray, expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        if ours.dtype not in dtypes.INEXACT:
            np.testing.assert_array_equal(ours, theirs)
            continue
        allowed = max(tolerance, {dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2}.get(ours.dtype, 0))
        wide = np.complex128 if ours.dtype in dtypes.COMPLEX else np.float64
        np.testing.assert_allclose(ours.astype(wide), theirs.astype(wide), allowed, allowed)


def check_against_jax(row):
    """Jitted on the device under test, and one call at a time on the NumPy device."""
    expected = jax.jit(lambda *arrays: row.function(jax, *arrays))(*row.arrays)
    assert_trees_close(vktrace.jit(row.ours)(*row.arrays), expected, row.tolerance)
    with vktrace.default_device(NUMPY):
        assert_trees_close(row.ours(*map(vktrace.numpy.asarray, row.arrays)), expected, row.tolerance)


def check_vmap(row):
    """Each array mapped alone, and all together, against one call for each example."""
    count = len(row.arrays)
    others = [np.roll(x, 1, axis=0) if x.ndim else x for x in row.arrays]
    choices = {tuple(n == only for n in range(count)) for only in range(count)} | {(True,) * count}
    with vktrace.default_device(NUMPY):
        one = vktrace.jit(row.ours)
        for mapped in sorted(choices) if count else ():
            triples = list(zip(row.arrays, others, mapped, strict=True))
            first, second = one(*row.arrays), one(*(y if flag else x for x, y, flag in triples))
            expected = vktrace.tree.map(lambda a, b: np.stack([a, b, b]), first, second)
            stacked = [np.stack([x, y, y], -1) if flag else x for x, y, flag in triples]
            batched = vktrace.vmap(row.ours, [-1 if flag else None for flag in mapped])
            assert_trees_close(vktrace.jit(batched)(*stacked), expected, row.tolerance)


def _in_float64(function, like):
    graph = vktrace.make_graph(function)(*like)

    def run(*arrays):
        outer = reference.double_precision.set(True)
        try:
            return reference.evaluate(graph, arrays)
        finally:
            reference.double_precision.reset(outer)

    return run


def check_derivatives(row, order=2):
    """Forward and reverse mode against central differences, in float64, and likewise the gradient's own."""
    floats = [number for number, x in enumerate(row.arrays) if x.dtype == np.float32]

    def function(*varying):
        arrays = dict(enumerate(map(vktrace.numpy.asarray, row.arrays))) | dict(
            zip(floats, varying, strict=True)
        )
        return [y for y in vktrace.tree.leaves(row.ours(*arrays.values())) if y.dtype == np.float32]

    if floats and row.smooth:
        _check_order(function, [row.arrays[number] for number in floats], order)


def _check_order(function, point, order):
    rng = np.random.default_rng(order)
    tangents = [rng.standard_normal(x.shape).astype(np.float32) for x in point]
    outputs = vktrace.eval_shape(function, *point)
    cotangents = [rng.standard_normal(y.shape).astype(np.float32) for y in outputs]
    values, step = _in_float64(function, point), 1e-6
    ahead, behind = (
        values(*(x + sign * step * t.astype(np.float64) for x, t in zip(point, tangents, strict=True)))
        for sign in (1, -1)
    )
    slopes = [(a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True)]
    forward = _in_float64(lambda *xs: vktrace.jvp(function, xs, tangents)[1], point)(*point)
    for found, slope in zip(forward, slopes, strict=True):
        np.testing.assert_allclose(found, slope, rtol=1e-4, atol=1e-5, equal_nan=False)

    def gradient(*xs):
        return list(vktrace.vjp(function, *xs)[1](cotangents))

    pairs = zip(_in_float64(gradient, point)(*point), tangents, strict=True)
    expected = sum(itertools.starmap(np.vdot, zip(slopes, cotangents, strict=True)))
    np.testing.assert_allclose(sum(itertools.starmap(np.vdot, pairs)), expected, 1e-4, 1e-5, equal_nan=False)
    if order > 1 and outputs:
        _check_order(gradient, point, order - 1)
