"""Every public function against NumPy and JAX, under each transformation. The rows are in table.txt."""

import ast
import contextlib
import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace.core import dtypes, reference
from vktrace.core.errors import UnsupportedError

HERE = Path(__file__).parent
# Each row runs jitted on the device under test. The other modes do so for one row in this many.
SAMPLE = 20
# Floats in general position, where finite differences apply.
SMOOTH = {"x", "y", "t", "r", "v", "s", "p", "u", "rising", "long", "wide"}


@functools.cache
def inputs(seed):
    rng = np.random.default_rng(seed)

    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    def integers(low, high, dtype=np.int32):
        return rng.integers(low, high, (4, 5)).astype(dtype)

    holes = normal(4, 5)
    holes[[0, 1, 1, 3], [0, 2, 4, 1]] = holes[2] = np.nan
    return {
        "x": normal(4, 5),
        "y": normal(4, 5),
        "t": normal(2, 3, 4),
        "r": normal(5),
        "v": normal(4),
        "s": normal(),
        "p": rng.uniform(0.5, 2.5, (4, 5)).astype(np.float32),
        "u": rng.uniform(-0.9, 0.9, (4, 5)).astype(np.float32),
        "rising": np.sort(normal(7)),
        # One past the edges of tiles and workgroups.
        "long": normal(1025),
        "wide": normal(65, 257),
        "fixed": normal(4, 5),
        "half": normal(4, 5).astype(np.float16),
        "holes": holes,
        "odd": np.array([0.0, -0.0, 1.5, -2.5, np.inf, -np.inf, np.nan], np.float32),
        "i": integers(-6, 7),
        "j": integers(-3, 4),
        "n": integers(1, 6),
        "byte": integers(0, 256, np.uint8),
        "b": integers(0, 3) > 0,
        "c": integers(0, 2) > 0,
        "k": np.array(2 - seed, np.int32),
        "idx": np.array([3, seed, -2, 3], np.int32),
    }


class Row(NamedTuple):
    number: int
    text: str
    heading: tuple[str, ...]

    @property
    def names(self):
        used = {node.id for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.Name)}
        return sorted(used & inputs(0).keys())

    def arguments(self, seed=0):
        return {name: inputs(seed)[name] for name in self.names}

    def function(self, module):
        """From a dictionary of arrays to the list of all arrays in the expression's value."""
        return lambda arrays: flattened(eval(self.text, {**vars(module), "fft": module.fft, **arrays}))

    def device(self):
        if self.number % SAMPLE:
            return vktrace.default_device(next(d for d in vktrace.devices() if d.platform == "numpy"))
        return contextlib.nullcontext()


def flattened(value):
    return (
        [leaf for item in value for leaf in flattened(item)] if isinstance(value, list | tuple) else [value]
    )


def read_rows():
    rows, heading = [], ()
    for line in (HERE / "table.txt").read_text().splitlines():
        if line in ("[numpy]", "[jax]", "[numpy eager]", "[jax eager]", "[numpy only]"):
            heading = tuple(line[1:-1].split())
        elif line and not line.startswith("#"):
            for text in line.split(" ; "):
                rows.append(Row(len(rows), text, heading))
    return rows


ROWS = read_rows()
JITTABLE = [row for row in ROWS if "eager" not in row.heading]


def over(rows):
    return pytest.mark.parametrize("row", rows, ids=[row.text[:60] for row in rows])


def on_device(row):
    return {name: jnp.asarray(x) for name, x in row.arguments().items()}


@functools.cache
def expected(row):
    """The values, and the shapes and dtypes, that the row should have."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if row.heading == ("numpy",):
            return row.function(np)(row.arguments()), jax.eval_shape(row.function(jax.numpy), row.arguments())
        if row.heading == ("numpy", "only"):
            return row.function(np)(row.arguments()), None
        function = row.function(jax.numpy)
        function = function if "eager" in row.heading else jax.jit(function)
        theirs = function(jax.device_put(row.arguments()))
        return theirs if "jax" in row.heading else row.function(np)(row.arguments()), theirs


def assert_close(actual, wanted):
    for number, (ours, theirs) in enumerate(zip(actual, wanted, strict=True)):
        ours, theirs, label = np.asarray(ours), np.asarray(theirs), f"result {number}"
        assert ours.shape == theirs.shape, label
        if ours.dtype in dtypes.FLOATS:
            tolerance = 1e-2 if ours.dtype in dtypes.HALVES else 2e-5
            scale = np.median(np.abs(finite)) if (finite := ours[np.isfinite(ours)].astype(float)).size else 0
            np.testing.assert_allclose(
                ours.astype(float), theirs.astype(float), tolerance, tolerance * scale + 1e-7, err_msg=label
            )
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=label)


def assert_as_expected(row, actual):
    values, types = expected(row)
    assert_close(actual, values)
    if types is not None:
        assert [(x.dtype, x.weak_type) for x in actual] == [(x.dtype, x.weak_type) for x in types]


@over(ROWS)
def test_values_and_dtypes_on_the_device(row):
    function = row.function(jnp)
    assert_as_expected(row, (function if "eager" in row.heading else vktrace.jit(function))(on_device(row)))


@over(JITTABLE)
def test_eagerly(row):
    with row.device():
        assert_as_expected(row, row.function(jnp)(on_device(row)))


@over([row for row in JITTABLE if row.names])
def test_vmap_equals_a_loop(row):
    function = row.function(jnp)
    examples = [row.arguments(seed) for seed in (0, 1)]
    with row.device():
        batched = vktrace.jit(vktrace.vmap(function))(jax.tree.map(lambda *xs: np.stack(xs), *examples))
    graph = vktrace.make_graph(function)(examples[0])
    looped = [reference.evaluate(graph, list(example.values())) for example in examples]
    assert_close(batched, map(np.stack, zip(*looped, strict=True)))


def in_double_precision(graph, arrays):
    token = reference.double_precision.set(True)
    try:
        return reference.evaluate(graph, arrays)
    finally:
        reference.double_precision.reset(token)


@over([row for row in JITTABLE if SMOOTH.intersection(row.names)])
def test_gradient_matches_finite_differences(row, rng):
    point = {name: x for name, x in row.arguments().items() if name in SMOOTH}
    others = {name: x for name, x in row.arguments().items() if name not in SMOOTH}

    def loss(point):
        total = jnp.float32(0)
        for x in row.function(jnp)({**point, **jax.tree.map(jnp.asarray, others)}):
            if x.dtype == np.float32:
                weights = np.random.default_rng(x.size).uniform(0.5, 1.5, x.shape)
                total += (jnp.where(jnp.isfinite(x), x, 0) * weights).sum()
        return total

    values = [x.astype(np.float64) for x in point.values()]
    directions = [rng.standard_normal(x.shape) for x in values]
    forward = vktrace.make_graph(loss)(point)
    (above,), (below,) = (
        in_double_precision(forward, [x + step * d for x, d in zip(values, directions, strict=True)])
        for step in (1e-7, -1e-7)
    )
    gradients = in_double_precision(vktrace.make_graph(vktrace.grad(loss))(point), values)
    slope = sum(np.vdot(gradient, d) for gradient, d in zip(gradients, directions, strict=True))
    np.testing.assert_allclose(slope, (above - below) / 2e-7, rtol=1e-5, atol=1e-6 + 1e-7 * abs(above))
    if row.number % SAMPLE == 0:
        for ours, exact in zip(vktrace.jit(vktrace.grad(loss))(point).values(), gradients, strict=True):
            np.testing.assert_allclose(ours, exact, rtol=1e-3, atol=1e-4 * np.abs(exact).max())


def public_functions():
    found = {name: getattr(jnp, name) for name in jnp.__all__}
    for module in ("linalg", "fft"):
        found |= {f"{module}.{name}": getattr(found[module], name) for name in found[module].__all__}
    # Classes that NumPy owns, such as `floating`, are not ours to test.
    return {name: f for name, f in found.items() if callable(f) and f is not getattr(np, name, None)}


REFUSED = {name for name, f in public_functions().items() if (f.__doc__ or "").startswith("Refused")}


@pytest.mark.parametrize("name", sorted(REFUSED))
def test_what_we_lack_says_so(name):
    with pytest.raises(UnsupportedError, match=name):
        public_functions()[name](jnp.eye(2))


def test_every_public_function_has_a_row():
    def mentioned(source):
        nodes = ast.walk(ast.parse(source))
        return {ast.unparse(node) for node in nodes if isinstance(node, ast.Name | ast.Attribute)}

    covered = REFUSED.union(*(mentioned(row.text) for row in ROWS))
    # Functions that answer with something other than arrays are tested there.
    elsewhere = mentioned((HERE / "test_namespace.py").read_text())
    covered |= {name.removeprefix("jnp.") for name in elsewhere if name.startswith("jnp.")}
    assert sorted(public_functions().keys() - covered) == []
