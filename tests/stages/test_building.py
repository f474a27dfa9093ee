"""Wiring, `build` and `forward`."""

import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vktrace
from tests.stages.graphs import fusion, fusion_nodes, inputs_of, snapshot, table
from vktrace import layers, nn, optim
from vktrace.stages import (
    AppliedLoss,
    Batch,
    ConcatNode,
    FeatureSet,
    MergeNode,
    ModelGraph,
    ModelNode,
    Reference,
    Sampler,
)

DATA = table()
BATCH = DATA.batch(range(4, 12))


def test_nodes_and_references_are_immutable():
    node = ModelNode("m", nn.relu, DATA.select(["a", "b"]))
    with pytest.raises(AttributeError, match="rename"):
        node.label = "other"
    with pytest.raises(dataclasses.FrozenInstanceError):
        node.inputs[0].label = "other"
    assert hash(node.inputs[0]) == hash(Reference("data", DATA.id, ("a", "b")))


def test_limits_hold_as_soon_as_a_node_is_wired():
    class Exclusive(ModelNode):
        max_consumers = 1

    with pytest.raises(ValueError, match="given 2 inputs, but takes at most 1"):
        ModelNode("m", nn.relu, ["a", "b"])
    with pytest.raises(ValueError, match="takes at least 2"):
        ModelGraph([ConcatNode("c", ["a"])])
    graph = ModelGraph(
        [*fusion_nodes(DATA), Exclusive("only", nn.relu, DATA), ModelNode("a", nn.relu, "only")]
    )
    for source, limit in [("only", 1), ("error", 0), ("batches", 0)]:
        with pytest.raises(ValueError, match=f"at most {limit} consumers"):
            graph.add_node(ModelNode("b", nn.relu, source))
    assert "b" not in graph


def test_a_reference_resolves_by_id_first_and_label_second():
    other = table(label="other")
    by_id = ModelNode("by id", nn.relu, Reference("other", DATA.id))
    by_label = ModelNode("by label", nn.relu, Reference("other", "unknown id"))
    graph = ModelGraph([DATA, other, by_id, by_label])
    assert (inputs_of(graph, by_id), inputs_of(graph, by_label)) == (["data"], ["other"])


def test_references_resolve_in_their_own_graph():
    node = ModelNode("m", nn.relu, "data")
    graphs = [ModelGraph([FeatureSet("data", {"x": np.ones((1, width))}), node]) for width in (2, 5)]
    assert [graph.output_type(node).shape for graph in graphs] == [(2,), (5,)]


def test_the_order_of_construction_is_free():
    graph = ModelGraph()
    for node in reversed(fusion_nodes(DATA)):
        graph.add_node(node)
    assert snapshot(graph) == snapshot(fusion())
    assert (
        list(graph.forward(BATCH))
        == list(fusion().forward(BATCH))
        == ["data", "left", "right", "join", "head"]
    )


def test_renaming_breaks_nothing():
    graph = fusion(DATA)
    left, before = graph["left"], graph.forward(BATCH)["head"].value
    graph.rename("left", "other")
    graph.rename("right", "left")
    assert graph[left].label == "other" and inputs_of(graph, "join") == ["other", "left"]
    assert_array_equal(graph.forward(BATCH)["head"].value, before)


def test_shapes_are_checked_before_any_weight_is_made_or_data_moves():
    seen = []

    class Spy(layers.Layer):
        def init(self, key, x):
            seen.append(type(x))
            return {"huge": vktrace.numpy.zeros((1 << 20, 1 << 20))}, {}

        def apply(self, params, state, x, *, training=False, key=None):
            return x, state

    data = FeatureSet("data", {"x": np.broadcast_to(np.float32(0), (1 << 36, 4))})
    graph = ModelGraph([data, ModelNode("spy", Spy(), data), ModelNode("bad", layers.Conv2D(1, 3), "spy")])
    with pytest.raises(ValueError, match=r"'bad', which gets f32\[batch,4\] from 'spy': Conv2D takes"):
        graph.build()
    assert seen == [vktrace.ShapeDtypeStruct]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (
            [ConcatNode("p", ["head", "r"]), ModelNode("q", nn.relu, "p"), ModelNode("r", nn.relu, "q")],
            "cycle: (p -> q -> r -> p|q -> r -> p -> q|r -> p -> q -> r)",
        ),
        ([ModelNode("p", nn.relu), ModelNode("q", nn.relu, "p")], "unreachable.*'p'.*'q'"),
        ([ModelNode("p", nn.relu, "haed")], "(?s)unresolved.*'p' reads 'haed'.*did you mean 'head'"),
        ([ModelNode("p", nn.relu, DATA.select("c"))], "no 'c' among the features"),
        ([ModelNode("p", nn.relu, DATA.select("a", targets="z"))], "no 'z' among the targets"),
        ([ModelNode("p", nn.relu, Reference("head", features="a"))], "no features to select"),
        ([ModelNode("p", lambda x: x.T, "head")], "keep the batch"),
        ([ModelNode("p", lambda x: (x, x), "head")], "one array"),
        ([ModelNode("p", lambda x: x.sum(1), "head"), ModelNode("q", layers.Dense(2), "p")], "batch, 1"),
        ([AppliedLoss("p", optim.squared_error, "left")], r"'p'.*from 'left'.*one shape"),
        ([AppliedLoss("p", optim.squared_error, "head", "z")], "no 'z' among the targets"),
        ([Sampler("p", "head", 2)], "FeatureSet"),
        ([ModelNode("head", nn.relu, "left")], "Two nodes have the label"),
        ([AppliedLoss("total", optim.l2_loss, "head")], "cannot be labelled"),
        ([ModelNode("p", layers.Dense(1), "head", optimizer=object())], "mix back ends"),
    ],
)
def test_build_reports(extra, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        ModelGraph([*fusion_nodes(DATA), *extra]).build()


def test_forward_gives_each_nodes_output_with_its_columns():
    graph = fusion(DATA)
    outputs = graph.forward(BATCH)
    (left, _), right, head = vktrace.device_get([graph.weights(n)[0] for n in ("left", "right", "head")])
    a, b = BATCH.features.values()
    joined = np.hstack([np.tanh(a @ left["weight"] + left["bias"]), b @ right["weight"] + right["bias"]])
    assert_allclose(outputs["join"].value, joined, atol=1e-5)
    assert_allclose(outputs["head"].value, joined @ head["weight"] + head["bias"], atol=1e-5)
    assert outputs["head"].sample_ids.tolist() == list(range(4, 12))
    assert outputs["head"].tags["name"][0] == "row 4"
    assert_array_equal(outputs["head"].targets["y"], DATA.targets["y"][4:12])


def test_forward_runs_only_the_active_nodes_and_their_ancestors():
    # The batch lacks what the other branch would read.
    outputs = fusion(DATA).forward(Batch({"a": BATCH.features["a"]}), active_nodes="left")
    assert list(outputs) == ["data", "left"] and outputs["left"].value.shape == (8, 3)


def test_selectors_choose_and_order_columns():
    data = FeatureSet("data", {"p": [1.0], "q": [[2.0, 3.0]]}, {"y": [0], "z": [1]}, {"t": ["x"]})
    node = ModelNode("m", nn.identity, data.select(["q", "p"], targets="z", tags=[]))
    output = ModelGraph([data, node]).forward(data.batch())["m"]
    assert (output.value.tolist(), list(output.targets), output.tags) == ([[2, 3, 1]], ["z"], {})


def test_a_users_merge_joins_two_feature_sets():
    class Difference(MergeNode):
        def merge(self, values):
            return values[0] - values[1]

    first, second = FeatureSet("first", {"x": [5.0, 7.0]}), FeatureSet("second", {"x": [1.0, 2.0]})
    sampler = Sampler("s", [first, second], 2, shuffle=False)
    graph = ModelGraph([first, second, sampler, Difference("d", [first, second])])
    assert graph.forward(next(graph.batches(sampler)))["d"].value.tolist() == [4, 5]
    with pytest.raises(ValueError, match="A batch is needed for each"):
        graph.forward(first.batch())
    with pytest.raises(ValueError, match="different numbers of rows"):
        graph.forward({first.label: first.batch(), second.label: second.batch([0])})


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (np.ones((2, 3)), "Expected a Batch"),
        (Batch({"a": np.ones((2, 3))}), "no 'b' among the batch's features"),
        (Batch({"a": np.ones((2, 3)), "b": np.ones((2, 4))}), r"'b' is f32\[batch,3\], but the batch has"),
        (DATA.batch([]), "at least one row"),
    ],
)
def test_a_bad_batch_is_refused(batch, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        fusion(DATA).forward(batch)
