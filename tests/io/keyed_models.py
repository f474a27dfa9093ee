"""Models whose state holds random keys. vktrace 0.1.0 saved `released_keys` from these."""

import numpy as np

import vktrace
from vktrace import layers, optim, random
from vktrace.stages import AppliedLoss, FeatureSet, ModelGraph, ModelNode, Sampler


class Jitter(layers.Layer):
    def init(self, key, x):
        return {}, {"keys": random.split(key, 3), "last": key}

    def apply(self, params, state, x, *, training=False, key=None):
        following = {"keys": random.split(state["keys"][0], 3), "last": state["keys"][2]}
        return x + random.normal(state["last"], x.shape), following if training else state


def _noisy_update(gradients, key, params=None):
    key, drawn = random.split(key)
    return vktrace.tree.map(lambda g: -0.1 * g * random.uniform(drawn), gradients), key


NOISY_SGD = optim.GradientTransformation(lambda params: random.key(3), _noisy_update)


def table():
    x = np.linspace(-1, 1, 16, dtype=np.float32).reshape(8, 2)
    return FeatureSet("data", {"x": x}, {"y": x[:, :1]})


def supply():
    return {"data": table(), "model": layers.Sequential(Jitter(), layers.Dense(1))}


def model_graph():
    data, model = supply().values()
    nodes = [
        data,
        ModelNode("model", model, data.select("x")),
        AppliedLoss("error", optim.squared_error, "model"),
        Sampler("rows", data, 4),
    ]
    return ModelGraph(nodes, optimizer=NOISY_SGD)


def next_loss(graph):
    return graph.fit("rows", 1, progress=False)[-1]["total"]


def keyed_tree(library):
    return {"one": library.random.key(5), "many": [library.random.split(library.random.key(6), (2, 3))]}


def draws(library):
    """Format 1 has no typed arguments or results, so its keys are raw ones or closed over."""
    held = library.random.split(library.random.key(7))

    def function(words):
        key = library.random.fold_in(library.random.wrap_key_data(words), 1)
        return library.random.key_data(key), library.random.bits(held[1], (2,))

    return function
