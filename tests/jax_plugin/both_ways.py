"""Runs a function through the plugin and on JAX's CPU, and compiles it from JAX and from vktrace's own API.

A function that is compiled both ways takes the library, `jax` or `vktrace`, as its first argument.
"""

import functools
from collections import Counter
from unittest import mock

import jax
import numpy as np
import pytest

import vktrace
from tests.compiler.fuzzing.targets import RICHEST
from vktrace.compiler.pipeline import compile_graph
from vktrace.core.tracing import trace_tree
from vktrace.jax_plugin._translation import module


def assert_agrees(function, *args, tolerance=1e-5):
    """`tolerance` is relative to each result's largest finite magnitude. Integers must be equal."""
    results = []
    # Without optimisation, which the suite turns off, XLA's CPU code gives NaN for some masked softmaxes.
    for platform, options in ("vulkan", {}), ("cpu", {"xla_backend_optimization_level": 2}):
        with jax.default_device(jax.devices(platform)[0]), jax.default_matmul_precision("highest"):
            jitted = jax.jit(lambda *args: function(*args), compiler_options=options)
            results.append(jax.tree.leaves(jitted(*args)))
    for got, expected in zip(*results, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        if not jax.dtypes.issubdtype(got.dtype, np.floating):
            np.testing.assert_array_equal(got, expected)
            continue
        got, expected = np.asarray(got).astype(np.float64), np.asarray(expected).astype(np.float64)
        largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest)


def translated(function, *args):
    """The graph that the plugin makes of a JAX function. The device does not compile it."""
    graphs, translate = [], module.translate_module

    def translate_and_stop(code):
        graphs.append(translate(code).graph)
        raise vktrace.errors.UnsupportedError("That is far enough.")

    with jax.default_device(jax.devices("vulkan")[0]):
        lowered = jax.jit(lambda *args: function(*args)).lower(*args)
    stopping = mock.patch.object(module, "translate_module", translate_and_stop)
    with stopping, pytest.raises(Exception, match="far enough"):
        lowered.compile()
    return graphs[0]


def from_jax(function, *args):
    """The program that a large GPU would get."""
    return compile_graph(translated(function, *args), RICHEST)


def templates(program):
    return Counter(dispatch.kernel.name for dispatch in program.dispatches)


def bytes_moved(program):
    return sum(dispatch.bytes_moved for dispatch in program.dispatches)


def both_programs(function, *args):
    """The plugin's, and that of vktrace's own API. The arguments are `shaped`."""
    own_args = jax.tree.map(lambda x: vktrace.ShapeDtypeStruct(x.shape, x.dtype), args)
    with vktrace.default_matmul_precision("tensorfloat32"):  # As JAX's default allows.
        own = trace_tree(functools.partial(function, vktrace), own_args)[0].graph
    return from_jax(functools.partial(function, jax), *args), compile_graph(own, RICHEST)


def assert_costs_no_more(function, *args):
    plugin, own = both_programs(function, *args)
    assert templates(plugin) <= templates(own)
    assert plugin.scratch_bytes <= own.scratch_bytes + 1024
    assert bytes_moved(plugin) <= bytes_moved(own) + 1024
    return plugin


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)
