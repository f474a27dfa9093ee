"""Runs a function, or a module of StableHLO, with the plugin and on JAX's CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
from jaxlib.xla_client import CompileOptions

from vktrace.core import dtypes


def numbers(rng, dtype, *shape):
    x, y = rng.standard_normal((2, *shape))
    return np.asarray(x + 1j * y if np.dtype(dtype).kind == "c" else x, dtype)


def joined(*arrays):
    """One result takes one kernel."""
    return jnp.concatenate([x.ravel() for x in arrays])


def assert_equal_arrays(actual, expected, tolerance=0):
    """With no tolerance, zeros must have the same sign too."""
    for number, pair in enumerate(zip(actual, expected, strict=True)):
        found, wanted = map(np.asarray, pair)
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype), f"result {number}"
        if wanted.dtype in dtypes.COMPLEX:
            found, wanted = (np.stack([z.real, z.imag]) for z in (found, wanted))
        if wanted.dtype in dtypes.FLOATS:
            found, wanted = found.astype(np.float64), wanted.astype(np.float64)
            np.testing.assert_allclose(found, wanted, tolerance, tolerance, err_msg=f"result {number}")
            found, wanted = (np.signbit(x) & (x == 0) & (not tolerance) for x in (found, wanted))
        np.testing.assert_array_equal(found, wanted, err_msg=f"result {number}")


def run_function(platform, function, *arguments):
    device = jax.devices(platform)[0]
    with jax.default_device(device), jax.default_matmul_precision("highest"):
        results = jax.tree.leaves(jax.jit(function)(*arguments))
    assert all(x.devices() == {device} for x in results)
    return results


def assert_agrees(function, *arguments, tolerance=0):
    assert_equal_arrays(*(run_function(each, function, *arguments) for each in ("vulkan", "cpu")), tolerance)


def tensor_type(x):
    own = {"bool": "i1", "bfloat16": "bf16", "complex64": "complex<f32>", "complex128": "complex<f64>"}
    name = own.get(x.dtype.name) or dtypes.short_name(x.dtype).replace("u", "ui")
    return f"tensor<{''.join(f'{length}x' for length in x.shape)}{name}>"


def run_text(platform, body, *arguments):
    """`body` is that of `main`, with the arguments %a, %b and so on. `[2xf32]` is short for a tensor type."""
    body = re.sub(r"\[((?:\d+x)*(?:u?i\d+|b?f\d+|complex<f\d+>))\]", r"tensor<\1>", body)
    parameters = ", ".join(
        f"%{name}: {tensor_type(x)}" for name, x in zip("abcdefgh", arguments, strict=False)
    )
    results = body.rpartition(":")[2]
    text = f"module @test {{ func.func @main({parameters}) -> ({results}) {{\n{body}\n}} }}"
    device = jax.devices(platform)[0]
    with jax.enable_x64():
        executable = device.client.compile_and_load(text, [device], CompileOptions())
        outputs = executable.execute_sharded([jax.device_put(x, device) for x in arguments])
        return [np.asarray(shards[0]) for shards in outputs.disassemble_into_single_device_arrays()]


def assert_text_agrees(body, *arguments, tolerance=0):
    assert_equal_arrays(*(run_text(each, body, *arguments) for each in ("vulkan", "cpu")), tolerance)
