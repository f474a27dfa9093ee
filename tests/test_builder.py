"""Operation graphs made by hand, and cut down to named values."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose

import vktrace
import vktrace.numpy as jnp

RNG = np.random.default_rng(0)
X, FILTERS, WEIGHT, BIAS = (
    RNG.normal(size=s).astype("f4") for s in [(2, 6, 6, 1), (3, 3, 1, 2), (8, 3), (3,)]
)
STEPS = [
    lambda b: b.add_tensor("x", X.shape),
    lambda b: b.add_tensor("filters", data=FILTERS),
    lambda b: b.add_tensor("weight", data=WEIGHT),
    lambda b: b.add_tensor("bias", data=BIAS),
    lambda b: b.add_tensor("pooled", (2, 2, 2, 2), "float32"),
    lambda b: b.add_operation("Conv2D", ["x", "filters"], "maps", padding="valid"),
    lambda b: b.add_operation("ReLU", "maps", "active"),
    lambda b: b.add_operation("MaxPool", "active", "pooled", window=2),
    lambda b: b.add_operation("reshape", "pooled", "flat", shape=[2, 8]),
    lambda b: b.add_operation("Dense", ["flat", "weight", "bias"], "logits"),
    lambda b: b.add_operation("sin", "logits", "wave"),
    lambda b: b.add_operation("Add", ["wave", "bias"], "y"),
    lambda b: b.mark_input("x"),
    lambda b: b.mark_output("y"),
]


def build(steps):
    builder = vktrace.GraphBuilder()
    for step in steps:
        step(builder)
    return builder.build()


def pooled(x):
    maps = np.einsum("nyxcij,ijcf->nyxf", sliding_window_view(x, (3, 3), (1, 2)), FILTERS)
    return np.maximum(maps, 0).reshape(2, 2, 2, 2, 2, 2).max((2, 4))


def reference(x):
    return np.sin(pooled(x).reshape(2, 8) @ WEIGHT + BIAS) + BIAS


def test_the_order_of_the_calls_does_not_matter():
    texts = {str(build(STEPS[n] for n in RNG.permutation(len(STEPS)))) for _ in range(5)}
    assert texts == {str(build(STEPS))}


def test_the_graph_can_be_called_jitted_and_differentiated():
    graph = build(reversed(STEPS))
    assert isinstance(graph, vktrace.Graph) and str(graph.outputs[0]) == "y: f32[2,3]"
    assert_allclose(graph(X), reference(X), atol=1e-4)
    assert_allclose(vktrace.jit(graph)(X), reference(X), atol=1e-4)
    direction = np.random.default_rng(1).normal(size=X.shape)
    slope = (reference(X + 1e-6 * direction) - reference(X - 1e-6 * direction)).sum() / 2e-6
    gradient = vktrace.jit(vktrace.grad(lambda x: graph(x).sum()))(X)
    assert np.vdot(np.asarray(gradient), direction) == pytest.approx(slope, rel=1e-3)


def test_a_graph_is_cut_at_named_values():
    graph = build(STEPS)
    front, back = graph.cut(["pooled", "x"]), graph.cut("y", inputs="pooled")
    assert "sin" not in str(front) and "convolution" not in str(back)
    assert_allclose(front(X)[0], pooled(X), atol=1e-5)
    assert_allclose(back(pooled(X)), reference(X), atol=1e-4)


def test_a_traced_graph_can_be_cut_too():
    graph = vktrace.make_graph(lambda x, y: jnp.exp(jnp.sin(x)) * y)(1.0, 2.0)
    assert float(graph.cut("sin_0", inputs="x")(1.0)) == pytest.approx(np.sin(1))
    with pytest.raises(ValueError, match=r"also depend on \['y'\]"):
        graph.cut(graph.outputs[0].name, inputs="sin_0")
    with pytest.raises(ValueError, match="did you mean 'sin_0'"):
        graph.cut("sin0")


def test_a_users_name_wins_over_one_made_inside_an_operation():
    taken = next(v.name for n in build(STEPS).nodes for v in n.outputs if v.name.startswith("convolution"))
    graph = build([*STEPS, lambda b: b.add_operation("negative", "y", taken)])
    assert graph.cut(taken).output_types[0].shape == (2, 3)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (
            lambda b: [b.add_operation("ReLU", *pair) for pair in ["ab", "bc", "ca"]],
            "cycle: (a -> b -> c -> a|b -> c -> a -> b|c -> a -> b -> c)",
        ),
        (lambda b: b.add_operation("ReLU", "logit", "z"), r"(?s)produces the tensor 'logit'.*'logits'"),
        (lambda b: b.mark_output("absent"), "Nothing produces the tensor 'absent'"),
        (lambda b: b.add_tensor("loose", (1,)), "Nothing produces the tensor 'loose'"),
        (lambda b: b.add_tensor("logits", (2, 4)), r"'logits' is declared as f32\[2,4\].*f32\[2,3\]"),
        (lambda b: b.add_tensor("logits", dtype="int32"), r"declared as i32\[2,3\]"),
        (lambda b: b.add_tensor("c", (2,), data=[1.0]), r"its data is f32\[1\]"),
        (lambda b: b.add_tensor("x"), "added already"),
        (lambda b: b.add_operation("ReLU", "x", "y"), "Both"),
        (lambda b: b.mark_input("y"), "both an input and an operation's result"),
        (lambda b: b.mark_input("new"), "has no shape"),
        (lambda b: b.add_operation("Relu", "x", "z"), "did you mean 'ReLU'"),
        (lambda b: b.add_operation("ReLU", "x", "z", slope=2), "slope"),
        (lambda b: b.add_operation("ReLU", "x", ["z", "w"]), "names 2 outputs, but makes 1"),
        (lambda b: b.add_operation("Dense", ["x", "weight"], "z"), r"In `z = Dense\(x, weight\)`"),
    ],
)
def test_mistakes_are_named(extra, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        build([*STEPS, extra])


def test_an_operation_with_nothing_to_do_keeps_both_names():
    builder = vktrace.GraphBuilder()
    builder.add_tensor("x", (1, 2))
    builder.add_operation("Flatten", "x", "flat")
    builder.add_operation("ReLU", "flat", "active")
    builder.add_operation("Flatten", "active", "y")
    builder.mark_input("x")
    builder.mark_output("y")
    graph, x = builder.build(), np.float32([[-1, 2]])
    assert graph.cut("flat")(x).tolist() == [[-1, 2]]
    assert vktrace.jit(graph.cut("active"))(x).tolist() == vktrace.jit(graph)(x).tolist() == [[0, 2]]
    assert graph.cut("y", inputs="active")(x).tolist() == [[-1, 2]]


@pytest.mark.parametrize("shape", [(None, 3), ("batch", 3)])
def test_an_open_axis_is_refused_by_name(shape):
    with pytest.raises(vktrace.errors.ShapeError, match="The shape of 'x' must be a sequence of integers"):
        vktrace.GraphBuilder().add_tensor("x", shape)
