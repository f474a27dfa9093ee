"""PyTorch and Keras models as stages, against the same training in those libraries alone."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.stages.graphs import assert_trees_close, changed, snapshot, table
from vktrace import layers, optim
from vktrace.stages import AppliedLoss, ModelGraph, ModelNode, Sampler, cross_validate

pytestmark = pytest.mark.frameworks

DATA = table()
BATCH = DATA.batch()
A, Y = DATA.features["a"], DATA.targets["y"]


class Torch:
    def __init__(self):
        self.torch = importlib.import_module("torch")

    def make(self, stochastic=False, seed=0):
        nn = self.torch.nn
        self.torch.manual_seed(seed)
        noise = [nn.BatchNorm1d(4), nn.Dropout(0.3)] if stochastic else []
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), *noise, nn.Linear(4, 2))
        return model, self.torch.optim.Adam(model.parameters(), 0.05, eps=0.1)

    def weights(self, model):
        return [x.numpy().copy() for x in model.state_dict().values()]

    def step(self, model, optimizer):
        optimizer.zero_grad()
        (
            0.5 * self.torch.nn.functional.mse_loss(model(self.torch.tensor(A)), self.torch.tensor(Y))
        ).backward()
        optimizer.step()


class Keras:
    def __init__(self):
        self.keras = importlib.import_module("keras")

    def make(self, stochastic=False, seed=0):
        parts = self.keras.layers
        self.keras.utils.set_random_seed(seed)
        noise = [parts.BatchNormalization(), parts.Dropout(0.3)] if stochastic else []
        first = parts.Dense(4, "tanh", kernel_regularizer="l2")
        model = self.keras.Sequential([self.keras.Input((3,)), first, *noise, parts.Dense(2)])
        return model, self.keras.optimizers.Adam(0.05, epsilon=0.1)

    def weights(self, model):
        return model.get_weights()

    def step(self, model, optimizer):
        if not model.compiled:
            model.compile(optimizer, "mse", loss_weights=0.5, run_eagerly=True)
        model.train_on_batch(A, Y)


@pytest.fixture(scope="module", params=[Torch, Keras])
def library(request):
    return request.param()


def staged(model, optimizer, frozen=False):
    nodes = [
        DATA,
        ModelNode("m", model, DATA.select("a"), optimizer=optimizer, frozen=frozen),
        AppliedLoss("own", optim.squared_error, "m", weight=0.5),
        ModelNode("head", layers.Dense(2), "m", optimizer=optim.sgd(0.1)),
        AppliedLoss("later", optim.squared_error, "head"),
        Sampler("batches", DATA, 8),
    ]
    return ModelGraph(nodes)


def test_a_model_trains_itself_on_its_own_loss_only(library):
    (model, optimizer), reference = library.make(), library.make()
    graph = staged(model, optimizer)
    before = snapshot(graph)
    for _ in range(3):
        graph.train_step(BATCH)
        library.step(*reference)
    assert_trees_close(library.weights(model), library.weights(reference[0]))
    assert changed(before, graph) == {"head"}


def test_a_frozen_or_evaluated_model_does_not_change(library):
    model, optimizer = library.make(stochastic=True)
    before = library.weights(model)
    staged(model, optimizer).evaluate("batches")
    graph = staged(model, optimizer, frozen=True)
    graph.fit("batches", progress=False)
    assert_trees_close(library.weights(model), before, tolerance=0)
    assert_array_equal(*(graph.forward(BATCH)["m"].value for _ in range(2)))


def test_resumed_training_continues_exactly(library, tmp_path):
    model, optimizer = library.make(stochastic=True)
    graph = staged(model, optimizer)
    graph.fit("batches", progress=False)
    graph.save(tmp_path)
    graph.fit("batches", progress=False)
    other, other_optimizer = library.make(stochastic=True, seed=1)
    loaded = ModelGraph.load(tmp_path, {"data": DATA, "m": ModelNode("m", other, optimizer=other_optimizer)})
    loaded.fit("batches", progress=False)
    for found, expected in zip(library.weights(other), library.weights(model), strict=True):
        assert_array_equal(found, expected)
    assert snapshot(loaded) == snapshot(graph)


def test_every_fold_starts_from_the_same_weights_and_optimiser_state(library):
    model, optimizer = library.make(stochastic=True)
    graph, before = staged(model, optimizer), library.weights(model)
    first, second = cross_validate(graph, "batches", DATA.folds(2)[:1] * 2, 2, progress=False).histories
    assert first == second and first[0]["val_own"] != first[1]["val_own"]
    assert_trees_close(library.weights(model), before, tolerance=0)
    graph.fit("batches", progress=False)
    with pytest.warns(UserWarning, match=r"leaves \['m'\] trained"):
        graph.build(reset=True)


def test_a_missing_value_is_refused(library):
    graph = staged(*library.make())
    with pytest.raises(ValueError, match=r"'a', at \[0\], has a missing value in row 0"):
        graph.predict("m", {"a": A * np.nan})


def test_a_module_takes_and_gives_dicts():
    torch = Torch().torch

    class Two(torch.nn.Linear):
        def forward(self, left, right):
            return {"sum": super().forward(left + right), "sign": left > 0}

    model = Two(3, 2)
    node = ModelNode(
        "m",
        model,
        DATA.select({"left": "a", "right": "a"}),
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
    )
    graph = ModelGraph([DATA, node, AppliedLoss("error", optim.squared_error, node.select("sum"))])
    history = graph.fit(Sampler("batches", DATA, 8), 2, progress=False)
    assert history[1]["error"] < history[0]["error"]
    assert_array_equal(graph.predict("m", {"a": A})["sign"], A > 0)


def test_mistakes_are_named(library):
    model, optimizer = library.make()
    graph_wise = ModelGraph(staged(model, None), optimizer=optim.sgd(0.1))
    native = ModelGraph([DATA, ModelNode("m", layers.Dense(2), DATA, optimizer=optimizer)])
    for graph in (graph_wise, native, staged(model, optim.sgd(0.1))):
        with pytest.raises(ValueError, match="mix back ends"):
            graph.build()
    with pytest.raises(ValueError, match=r"'m', which gets f32\[batch,6\] from 'data'"):
        ModelGraph([DATA, ModelNode("m", model, DATA)]).build()
    with pytest.raises(ValueError, match="no optimiser"):
        staged(model, None).train_step(BATCH)


def test_data_crosses_all_back_ends_in_one_graph():
    torch, keras = Torch(), Keras()
    (first, _), (second, _) = torch.make(), keras.make()
    nodes = [
        DATA,
        ModelNode("torch", first, DATA.select("a")),
        ModelNode("widen", lambda x: x[:, np.array([0, 1, 0])], "torch"),
        ModelNode("keras", second, "widen"),
    ]
    expected = second(first(torch.torch.tensor(A)).detach().numpy()[:, [0, 1, 0]])
    assert_allclose(ModelGraph(nodes).forward(BATCH)["keras"].value, expected, atol=1e-6)
