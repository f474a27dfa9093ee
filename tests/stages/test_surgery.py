"""Rewiring a built graph."""

import pytest

import vktrace
from tests.stages.graphs import changed, fusion, inputs_of, snapshot, table
from vktrace import layers, nn, optim
from vktrace.stages import AppliedLoss, ConcatNode, FeatureSet, ModelNode

DATA = table()
BATCH = DATA.batch(range(8))


def new(width=3):
    return ModelNode("new", layers.Dense(width))


@pytest.fixture
def graph():
    made = fusion(DATA, optim.sgd(0.1, momentum=0.9))
    made.train_step(BATCH)
    return made


@pytest.mark.parametrize(
    ("operate", "wiring"),
    [
        (lambda g: g.add_node(ModelNode("new", layers.Dense(3), "left")), {"new": ["left"]}),
        (lambda g: g.remove_node("left"), {"join": ["data", "right"]}),
        (lambda g: g.replace_node("left", new()), {"join": ["new", "right"], "new": ["data"]}),
        (lambda g: g.insert_node_between(new(), "left", "join"), {"join": ["new", "right"], "new": ["left"]}),
        (lambda g: g.insert_node_before(new(), "right"), {"right": ["new"], "new": ["data"]}),
        (lambda g: g.insert_node_after(new(), "left"), {"join": ["new", "right"], "new": ["left"]}),
        (lambda g: g.insert_node_after(new(2), "head"), {"error": ["new"]}),
        (lambda g: g.insert_node_after(new(), DATA.select("b")), {"right": ["new"], "batches": ["data"]}),
    ],
)
def test_surgery_keeps_merge_order_and_the_other_weights(graph, operate, wiring):
    before = snapshot(graph)
    operate(graph)
    assert {label: inputs_of(graph, label) for label in wiring} == wiring
    assert changed(before, graph) <= {"new"}
    assert graph.forward(BATCH)["head"].value.shape == (8, 2)


def test_a_removed_nodes_selection_passes_to_its_consumer(graph):
    graph.remove_node("left")
    assert graph.forward(BATCH)["join"].value[:, :3].tolist() == BATCH.features["a"].tolist()


def test_a_removed_merge_leaves_its_inputs_in_its_place(graph):
    graph.add_node(ConcatNode("outer", ["head", "join", DATA.select("a")]))
    graph.replace_node("head", ModelNode("head", layers.Dense(2), "left"))
    graph.remove_node("join")
    assert inputs_of(graph, "outer") == ["head", "left", "right", "data"]


def test_a_node_is_inserted_before_all_consumers(graph):
    graph.add_node(AppliedLoss("rebuild", optim.l2_loss, "left", DATA.select("a")))
    graph.insert_node_after(ModelNode("new", nn.relu), "left")
    assert inputs_of(graph, "rebuild") == ["new", "data"] and inputs_of(graph, "join") == ["new", "right"]


def test_a_wider_input_needs_leave_to_reinitialise(graph):
    before, skip = snapshot(graph), ConcatNode("skip", [DATA.select("a")])
    with pytest.raises(
        ValueError, match=r"(?s)'head', which now gets f32\[batch,9\].*reinitialize=\['head'\]"
    ):
        graph.insert_node_before(skip, "head")
    graph.insert_node_before(skip, "head", reinitialize="head")
    assert inputs_of(graph, "skip") == ["join", "data"] and changed(before, graph) == {"head"}
    graph.train_step(BATCH)


def test_the_optimiser_state_of_untouched_nodes_survives(graph):
    steady = fusion(DATA, optim.sgd(0.1, momentum=0.9))
    steady.train_step(BATCH)
    graph.insert_node_after(new(), "left")
    graph.remove_node("new")
    for each in (graph, steady):
        each.train_step(BATCH)
    assert snapshot(graph) == snapshot(steady)


def test_a_feature_set_can_be_replaced(graph):
    graph.replace_node("data", table(24, "more"))
    assert len(list(graph.batches("batches"))) == 3


@pytest.mark.parametrize(
    ("operate", "message"),
    [
        (lambda g: g.add_node(ModelNode("new", nn.relu, "absent")), "unresolved"),
        (lambda g: g.add_node(new()), "unreachable"),
        (lambda g: g.add_node(g["left"]), "in the graph already"),
        (lambda g: g.remove_node("join"), "takes at most 1"),
        (lambda g: g.remove_node("data"), "unreachable"),
        (lambda g: g.remove_node("absent"), "no node 'absent'"),
        (lambda g: g.replace_node("left", new(5)), "do not fit"),
        (lambda g: g.replace_node("left", ModelNode("new", nn.relu, "head")), "cycle"),
        (lambda g: g.replace_node("data", FeatureSet("data", {"c": [1.0]})), "no 'a' among"),
        (lambda g: g.replace_node("left", layers.Dense(3)), "Expected the new node"),
        (lambda g: g.insert_node_between(new(), "left", "head"), "no edge"),
        (lambda g: g.insert_node_before(new(), "join"), "different values"),
        (lambda g: g.insert_node_after(new(), "data"), "different values"),
        (lambda g: g.insert_node_after(new(), "head"), "one shape"),
        (lambda g: g.rename("left", "right"), "Two nodes"),
        (lambda g: g.freeze("left", "join"), "ModelNode"),
    ],
)
def test_a_failure_changes_nothing(graph, operate, message):
    nodes, before = list(graph), snapshot(graph)
    with pytest.raises(vktrace.VktraceError, match=message):
        operate(graph)
    assert list(graph) == nodes and snapshot(graph) == before


def test_a_node_that_takes_a_freed_label_gets_random_numbers_of_its_own():
    graph = fusion(DATA)
    graph.rename("head", "old")
    graph.add_node(ModelNode("head", layers.Dense(2), "join"))
    weights = snapshot(graph)
    assert weights["head"] != weights["old"]
