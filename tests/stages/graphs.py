"""Small graphs that the tests share. Equal shapes let them share compiled kernels too."""

import numpy as np

import vktrace
from vktrace import layers, nn, optim
from vktrace.stages import AppliedLoss, ConcatNode, FeatureSet, ModelGraph, ModelNode, Sampler


def table(rows=16, label="data"):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, rows, 3), np.float32)
    targets = {"y": a[:, :2] - 2 * b[:, 1:]}
    return FeatureSet(label, {"a": a, "b": b}, targets, {"name": [f"row {n}" for n in range(rows)]})


def fusion_nodes(data, **options):
    return [
        data,
        ModelNode("left", layers.Sequential(layers.Dense(3), nn.tanh), data.select("a"), **options),
        ModelNode("right", layers.Dense(3), data.select("b"), **options),
        ConcatNode("join", ["left", "right"]),
        ModelNode("head", layers.Dense(2), "join", **options),
        AppliedLoss("error", optim.squared_error, "head"),
        Sampler("batches", data, 8),
    ]


def fusion(data=None, optimizer=None):
    return ModelGraph(fusion_nodes(data or table()), optimizer=optimizer or optim.sgd(0.1)).build()


def chain(data=None, optimizer=None):
    """Three stages, with statistics and randomness in the middle one."""
    data = data or table()
    middle = layers.Sequential(layers.Dense(3, use_bias=False), layers.BatchNorm(), layers.Dropout(0.25))
    nodes = [
        data,
        ModelNode("first", layers.Dense(3), data.select("a")),
        ModelNode("middle", middle, "first"),
        ModelNode("head", layers.Dense(2), "middle"),
        AppliedLoss("error", optim.squared_error, "head"),
        Sampler("batches", data, 8),
    ]
    return ModelGraph(nodes, optimizer=optimizer or optim.adamw(0.05, weight_decay=0.1)).build()


def snapshot(graph):
    """The bytes of each model's parameters and state."""
    models = [node for node in graph if isinstance(getattr(node, "model", None), layers.Layer)]
    return {n.label: [np.asarray(x).tobytes() for x in vktrace.tree.leaves(graph.weights(n))] for n in models}


def changed(before, graph):
    return {label for label, now in snapshot(graph).items() if now != before.get(label)}


def inputs_of(graph, node):
    return [graph[each].label for each in graph[node].inputs]


def assert_trees_close(found, expected, tolerance=1e-5):
    vktrace.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=tolerance), found, expected)
