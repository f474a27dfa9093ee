"""Global options, and the caches that must tell their values apart."""

import threading

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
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
    with pytest.raises(vktrace.errors.ArgumentError, match=f"no option 'jax_enable_x64'(.|\n)*{NAME}"):
        vktrace.config.update("jax_enable_x64", True)
    for value in ["tf32", "F64_F64_F64", 1, ["high"]]:
        with pytest.raises(vktrace.errors.ArgumentError, match=r"cannot be(.|\n)*'tensorfloat32'"):
            vktrace.config.update(NAME, value)
    assert not hasattr(vktrace.config, "jax_enable_x64")
