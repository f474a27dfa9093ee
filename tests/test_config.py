"""Global options, and the caches that must tell their values apart."""

import contextlib
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.parity import NUMPY
from vktrace import lax

NAME = "jax_default_matmul_precision"
X = np.ones((4, 4), np.float32)


def precisions(graph):
    found = {node.params["precision"] for node in graph.nodes if "precision" in node.params}
    bodies = [x for node in graph.nodes for x in node.params.values() if isinstance(x, vktrace.Graph)]
    return found.union(*map(precisions, bodies))


def recorded(function):
    return precisions(vktrace.make_graph(function)(X))


def square(x):
    return x @ x


@pytest.fixture(autouse=True)
def restored():
    yield
    vktrace.config.update(NAME, None)


@pytest.mark.parametrize(
    "function",
    [
        square,
        vktrace.jit(square),
        vktrace.grad(lambda x: square(x).sum()),
        lambda x: jnp.einsum("ij,jk", x, x),
        lambda x: lax.dot(x, x, precision=lax.Precision.DEFAULT),
        lambda x: lax.conv(x[None, None], x[None, None], (1, 1), "SAME"),
        lambda x: lax.fori_loop(0, 3, lambda _, y: y @ y, x),
        lambda x: vktrace.nn.dot_product_attention(x[:, None], x[:, None], x[:, None]),
    ],
)
def test_each_setting_gets_its_own_trace(function):
    assert recorded(function) == {"highest"}
    with vktrace.default_matmul_precision("tensorfloat32"):
        assert recorded(function) == {"tensorfloat32"}
    vktrace.config.update(NAME, "BF16_BF16_F32_X3")
    assert recorded(function) == {"high"}


def test_calls_and_eager_loops_do_not_reuse_another_setting():
    def body(_, x):
        return x + (vktrace.config.read(NAME) == "high")

    jitted = vktrace.jit(lambda x: body(0, x))
    for value in [None] * 10 + ["high", None]:
        with vktrace.default_matmul_precision(value):
            assert int(jitted(0)) == int(lax.fori_loop(0, 1, body, 0)) == (value == "high")


def test_an_explicit_precision_wins():
    with vktrace.default_matmul_precision("bfloat16"):
        assert recorded(lambda x: jnp.dot(x, x, precision="float32")) == {"highest"}
        assert recorded(lambda x: jnp.dot(x, x, precision=(None, lax.Precision.HIGH))) == {"high"}


def test_an_update_reaches_all_threads_and_a_context_only_its_own():
    seen = []
    vktrace.config.update(NAME, "high")
    with vktrace.default_matmul_precision("highest"):
        thread = threading.Thread(target=lambda: seen.append(vktrace.config.jax_default_matmul_precision))
        thread.start()
        thread.join()
        seen.append(vktrace.config.read(NAME))
    assert seen == ["high", "highest"]


def test_unknown_names_and_values_are_refused():
    with pytest.raises(vktrace.errors.ArgumentError, match=r"no option 'enable_x46'(.|\n)*'jax_enable_x64'"):
        vktrace.config.update("enable_x46", True)
    for value in ["tf32", "F64_F64_F64", 1, ["high"]]:
        with pytest.raises(vktrace.errors.ArgumentError, match=r"cannot be(.|\n)*'tensorfloat32'"):
            vktrace.config.update(NAME, value)
    for name in [
        "jax_enable_x64",
        "jax_debug_nans",
        "jax_disable_jit",
        "jax_default_device",
        "jax_platforms",
    ]:
        with pytest.raises(vktrace.errors.ArgumentError, match="cannot be"):
            vktrace.config.update(name, 2)
    assert not hasattr(vktrace.config, "jax_enable_x46")


@contextlib.contextmanager
def updated(name, value):
    before = vktrace.config.read(name)
    vktrace.config.update(name, value)
    try:
        yield
    finally:
        vktrace.config.update(name, before)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_x64_is_an_option_and_a_context():
    with updated("jax_enable_x64", 1):
        assert in_another_thread(lambda: vktrace.typeof(1.0).dtype) == np.float64
        with vktrace.enable_x64(False):
            assert not vktrace.config.x64_enabled
    assert vktrace.typeof(1.0).dtype == np.float32


def test_debug_nans_reaches_all_threads_even_after_a_block():
    def make_nan():
        with vktrace.default_device(NUMPY):
            return jnp.log(-X)

    with vktrace.debug.check_indices(), vktrace.debug_nans(False):
        pass
    with updated("jax_debug_nans", True):
        for call in [make_nan, lambda: in_another_thread(make_nan)]:
            with pytest.raises(FloatingPointError, match="log"):
                call()
        with vktrace.debug_nans(False):
            make_nan()
    make_nan()


def test_disable_jit_reaches_all_threads_even_after_a_block():
    kind = vktrace.jit(lambda x: isinstance(x, float))
    with vktrace.disable_jit(False):
        pass
    with updated("jax_disable_jit", True):
        assert kind(1.0) is in_another_thread(lambda: kind(1.0)) is True
    assert not kind(1.0)


def test_options_choose_the_device(monkeypatch):
    def device():
        return in_another_thread(lambda: jnp.asarray(X).device)

    usual, numpy = device(), vktrace.devices("numpy")[0]
    monkeypatch.delenv("VKTRACE_DEVICE", raising=False)
    for name, value in [("jax_default_device", numpy), ("jax_platforms", "tpu,numpy")]:
        with updated(name, value):
            assert device() is numpy
    with updated("jax_platform_name", "cpu"):
        assert in_another_thread(vktrace.default_backend) == "cpu"
    with pytest.raises(RuntimeError, match="no device for 'tpu'"):
        vktrace.config.update("jax_platforms", "tpu")
    monkeypatch.setenv("VKTRACE_DEVICE", "vulkan")
    monkeypatch.setattr(vktrace.config, "_warned", set())
    with pytest.warns(UserWarning, match="VKTRACE_DEVICE"), updated("jax_platforms", "numpy"):
        assert device() is usual


def test_an_option_without_effect_warns_once_unless_it_holds_anyway(monkeypatch):
    monkeypatch.setattr(vktrace.config, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vktrace.config.update("jax_threefry_partitionable", True)
        for value in ["raise", "warn"]:
            with updated("jax_numpy_rank_promotion", value):
                assert vktrace.config.jax_numpy_rank_promotion == value
    assert [("jax_numpy_rank_promotion has no effect" in str(x.message), x.filename) for x in caught] == [
        (True, __file__)
    ]
