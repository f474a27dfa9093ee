"""Tracing: graphs, abstract values and pytrees, with no data and no device."""

import os
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest

import vktrace
import vktrace.numpy as jnp
from vktrace import ShapeDtypeStruct as Type
from vktrace.core.graph import remove_dead_nodes


def operations(graph):
    return [node.primitive.name for node in graph.nodes]


def test_a_graph_has_named_typed_values_and_operations_with_attributes():
    def model(layers, x):
        return jnp.tanh(x @ layers["w"].T).sum(1)

    graph = vktrace.make_graph(model)({"w": Type((4, 3), "f4")}, Type((2, 3), "f4"))
    assert list(map(str, graph.inputs)) == ["layers['w']: f32[4,3]", "x: f32[2,3]"]
    assert operations(graph) == ["transpose", "matmul", "tanh", "reduce_sum"]
    assert graph.nodes[-1].params == {"axes": (1,)}
    assert graph.output_types == (Type((2,), "f4"),)
    assert "reduce_sum_3: f32[2] = reduce_sum[axes=(1,)](tanh_2)" in str(graph)
    assert all("jnp.tanh(x @" in str(node.source) for node in graph.nodes)


def test_a_value_that_is_used_twice_is_one_node():
    graph = vktrace.make_graph(lambda x: (y := jnp.exp(x)) * y)(Type((2,), "f4"))
    assert graph.nodes[1].inputs == graph.nodes[0].outputs * 2


def test_shapes_need_no_data_and_no_device():
    script = """
import sys, vktrace, vktrace.numpy as jnp
huge = vktrace.ShapeDtypeStruct((10**6, 10**6), jnp.bfloat16)
f = lambda x: {"y": (x @ x + jnp.ones(10**6, x.dtype)).argmax(0)}
print(vktrace.eval_shape(f, huge)["y"], len(vktrace.make_graph(f)(huge).outputs), "vulkan" in sys.modules)
"""
    environment = {**os.environ, "VKTRACE_DEVICE": "no such device"}
    run = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert run.stdout == "i32[1000000] 1 False\n", run.stderr


def test_arguments_and_results_are_pytrees():
    Pair = namedtuple("Pair", "left right")
    f = vktrace.jit(lambda pair, *, table: [Pair(pair.right, None), {"sum": table["b"] - table["a"]}])
    (left, right), table = f(Pair(1, 2), table={"b": 5, "a": 3})
    assert (int(left), right, int(table["sum"])) == (2, None, 2)
    assert int(f(Pair(1, 2), table={"a": 3, "b": 5})[1]["sum"]) == 2


def test_a_captured_array_is_the_one_that_was_there_when_it_was_traced():
    host, resident = np.arange(3.0), jnp.arange(3.0)
    f = vktrace.jit(lambda x: x + host + resident)
    assert f(1.0).tolist() == [1, 3, 5]
    host[:] = 9
    vktrace.jit(lambda x: x.at[0].set(50), donate_argnums=0)(resident)
    assert f(1.0).tolist() == [1, 3, 5]


def test_a_nested_jit_is_inlined_and_may_close_over_tracers():
    def outer(x):
        return vktrace.jit(lambda y: jnp.exp(y) + x)(-x)

    assert operations(vktrace.make_graph(outer)(1.0)) == ["negative", "exp", "add"]
    assert float(vktrace.jit(outer)(0.0)) == 1


def test_a_function_gives_the_same_eagerly_under_jit_and_as_a_graph(rng):
    x = rng.standard_normal((3, 4), dtype=np.float32)

    def f(x):
        return jnp.where(x > 0, x, x * x).sum(0)

    for got in f(jnp.asarray(x)), vktrace.jit(f)(x), vktrace.make_graph(f)(x)(x):
        np.testing.assert_allclose(got, np.where(x > 0, x, x * x).sum(0), rtol=1e-6)


def test_python_may_branch_on_a_value_under_a_bare_grad():
    slope = vktrace.grad(lambda x: x * x if x > 0 else -3 * x)
    assert (float(slope(2.0)), float(slope(-2.0))) == (4, -3)


def test_dead_nodes_go_and_inputs_stay():
    graph = remove_dead_nodes(vktrace.make_graph(lambda x, y: (jnp.exp(y), -x)[1])(1.0, 2.0))
    assert (operations(graph), len(graph.inputs)) == (["negative"], 2)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1, Type((), "i4", True)),
        (1.0, Type((), "f4", True)),
        (True, Type((), "?")),
        (np.float64(1), Type((), "f4")),
        (np.ones(2, np.int64), Type((2,), "i4")),
        (np.ones(2, ">f2"), Type((2,), "f2")),
    ],
)
def test_host_values_enter_with_jaxs_types(value, expected):
    assert vktrace.eval_shape(lambda x: x, value) is expected


def test_drawings_keep_a_users_text_as_text():
    key = '"]; <script>`\n'
    graph = vktrace.make_graph(lambda x: -x[key])({key: 1.0})
    assert not {"<", "`"} & set(graph.to_mermaid())
    assert "op0 -->" in graph.to_mermaid() and "in0 -> op0" in graph.to_dot()
    assert all(line.replace('\\"', "").count('"') in (0, 2) for line in graph.to_dot().splitlines())
    assert graph._repr_markdown_() == f"```mermaid\n{graph.to_mermaid()}\n```"
