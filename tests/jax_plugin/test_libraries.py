"""Flax, Optax, NumPyro, Equinox and Diffrax, unchanged, against JAX on a CPU."""

import importlib.util
import os
import re
import subprocess
import sys

import diffrax
import equinox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose
from numpyro.infer.util import log_density

import vktrace
from tests.paths import PYTHON_PATH, ROOT


def example(name):
    spec = importlib.util.spec_from_file_location(name, ROOT / "examples" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def on_both(vulkan, cpu, device):
    """A function's results through the plugin, and on the CPU."""

    def run(function):
        results, submissions = [], []
        for each in vulkan, cpu:
            before = device.counters.submissions
            with jax.default_device(each):
                results.append(jax.device_get(function()))
            submissions.append(device.counters.submissions - before)
        assert submissions[0] > 0 == submissions[1]
        return results

    return run


def assert_trees_close(actual, expected, tolerance):
    for one, other in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert_allclose(one, other, rtol=tolerance, atol=tolerance * np.abs(other).max(), strict=True)


@pytest.mark.parametrize("name", ["flax_mnist", "numpyro_regression"])
def test_the_examples_are_plain_jax(name):
    assert "vktrace" not in (ROOT / "examples" / f"{name}.py").read_text()


@pytest.mark.slow
def test_the_flax_example_takes_the_steps_that_the_cpu_does(on_both):
    flax_mnist = example("flax_mnist")
    training, _ = flax_mnist.load_digits(None)
    actual, expected = on_both(lambda: flax_mnist.train(*training, steps=8)[1])
    assert_allclose(actual, expected, rtol=1e-3)


@pytest.mark.slow
def test_the_flax_example_learns_as_a_script(device):
    environment = {**os.environ, "JAX_PLATFORMS": "vulkan", "PYTHONPATH": PYTHON_PATH, "MNIST_DIR": ""}
    command = [sys.executable, ROOT / "examples" / "flax_mnist.py", "--steps", "60"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert f"Device: {device.name} (vulkan)" in result.stdout, result.stderr
    assert float(re.search(r"accuracy: ([\d.]+)%", result.stdout)[1]) > 88


@pytest.mark.slow
def test_the_numpyro_example_finds_the_posterior_that_the_cpu_does(on_both):
    regression = example("numpyro_regression")
    point = {"slope": 1.0, "noise": 0.7, "spread": 1.2, "offset": np.linspace(-1, 1, regression.GROUPS)}

    def density(point):
        return log_density(regression.model, regression.simulate(), {}, point)[0]

    assert_trees_close(*on_both(lambda: jax.jit(jax.value_and_grad(density))(point)), 1e-5)
    # Rounding soon parts two chains, so only their distributions agree.
    actual, expected = on_both(lambda: regression.infer(100).get_samples())
    for name in "slope", "noise", "offset":
        spread = expected[name].std(axis=0)
        assert (np.abs(actual[name].mean(axis=0) - expected[name].mean(axis=0)) < 0.7 * spread).all()
        assert_allclose(actual[name].std(axis=0), spread, rtol=0.45)


@pytest.mark.slow
def test_a_linen_transformer_with_batch_statistics(on_both, rng):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, tokens):
            x = linen.Embed(20, 16)(tokens)
            x += linen.MultiHeadDotProductAttention(2)(x, mask=linen.make_causal_mask(tokens))
            return linen.Dense(20)(linen.gelu(linen.BatchNorm(use_running_average=False)(x)))

    @jax.jit
    def step(tokens):
        def loss(params):
            logits, stats = Model().apply({**variables, "params": params}, tokens, mutable="batch_stats")
            return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, ::-1]).mean(), stats

        variables = Model().init(jax.random.key(0), tokens)
        (value, stats), gradients = jax.value_and_grad(loss, has_aux=True)(variables["params"])
        return value, stats, jnp.concatenate([x.ravel() for x in jax.tree.leaves(gradients)])

    tokens = rng.integers(20, size=(3, 40))
    with jax.default_matmul_precision("highest"):  # By default attention may round as TF32 does.
        assert_trees_close(*on_both(lambda: step(tokens)), 1e-4)


def test_an_equinox_recurrent_network(on_both, rng):
    @equinox.filter_jit
    @equinox.filter_value_and_grad
    def gradient(cell, xs):
        final = jax.vmap(lambda x: jax.lax.scan(lambda h, x: (cell(x, h), None), jnp.zeros(8), x)[0])(xs)
        return (final**2).mean()

    xs = rng.standard_normal((4, 12, 3), np.float32)
    assert_trees_close(*on_both(lambda: gradient(equinox.nn.GRUCell(3, 8, key=jax.random.key(0)), xs)), 1e-4)


def predators(rates, max_steps=256):
    def field(t, y, rates):
        return jnp.stack([rates[0] * y[0] - y[0] * y[1], y[0] * y[1] - rates[1] * y[1]])

    return diffrax.diffeqsolve(
        diffrax.ODETerm(field),
        diffrax.Tsit5(),
        t0=0,
        t1=4,
        dt0=0.1,
        y0=jnp.array([2.0, 1.0]),
        args=rates,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0, 4, 5)),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5),
        max_steps=max_steps,
    ).ys


def test_diffrax_solves_and_differentiates_at_its_defaults(on_both):
    solve = jax.jit(jax.value_and_grad(lambda rates: predators(rates).sum()))
    assert_trees_close(*on_both(lambda: solve(np.float32([1.1, 0.9]))), 1e-3)


@pytest.mark.slow
def test_diffrax_solves_a_stiff_system_in_float64(on_both):
    def robertson(t, y, args):
        slow, fast, middle = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return jnp.stack([middle - slow, slow - fast - middle, fast])

    def solve():
        controller = diffrax.PIDController(rtol=1e-4, atol=1e-7)
        problem = diffrax.ODETerm(robertson), diffrax.Kvaerno5(), 0, 100, 2e-4, jnp.array([1.0, 0.0, 0.0])
        return diffrax.diffeqsolve(*problem, stepsize_controller=controller, max_steps=200).ys

    with jax.enable_x64():
        assert_allclose(*on_both(solve), rtol=1e-9, strict=True)


def test_diffrax_says_when_it_runs_out_of_steps(vulkan):
    with jax.default_device(vulkan), pytest.raises(Exception, match="maximum number of solver steps"):
        predators(jnp.array([1.1, 0.9]), max_steps=2)


LIBRARY_CALLS = {
    "jnp": jnp.sin,
    "conversion": jnp.asarray,
    "index": lambda x: jnp.ones(3)[x.astype(int)],
    "linen": lambda x: linen.Dense(2).init(jax.random.key(0), x),
    "nnx": lambda x: nnx.Linear(3, 2, rngs=nnx.Rngs(0))(x),
    "equinox": lambda x: equinox.nn.Linear(3, 2, key=jax.random.key(0))(x),
    "optax": optax.tree.norm,
}


@pytest.mark.parametrize("name", LIBRARY_CALLS)
def test_a_jax_library_under_our_jit_is_pointed_to_the_plugin(name):
    with pytest.raises(vktrace.VktraceError, match="JAX_PLATFORMS=vulkan"):
        vktrace.jit(LIBRARY_CALLS[name])(np.ones(3))


def test_other_errors_of_jax_under_our_jit_stay_as_they_are():
    with pytest.raises(TypeError, match="incompatible shapes") as caught:
        vktrace.jit(lambda x: jnp.ones(2) + jnp.ones(3))(1.0)
    assert not isinstance(caught.value, vktrace.VktraceError)
