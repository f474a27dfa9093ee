"""Imported models as nodes, dicts between nodes, and widths that come from targets."""

import contextlib
import dataclasses
import importlib
import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import vktrace
from tests.stages.graphs import assert_trees_close, changed, snapshot, table
from vktrace import layers, nn, optim
from vktrace.stages import AppliedLoss, FeatureSet, ModelGraph, ModelNode, Sampler

RNG = np.random.default_rng(0)
IDS, MASK, Y = RNG.integers(0, 5, (8, 4)), RNG.random((8, 4), np.float32), RNG.random((8, 2), np.float32)
DATA = FeatureSet("data", {"tokens": IDS, "mask": MASK}, {"y": Y})
INPUTS = {"ids": "tokens", "mask": "mask"}


def imported(text, **shapes):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    for name, shape in shapes.items():
        values = np.random.default_rng(shape).standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return vktrace.onnx.load(model)


def from_onnx():
    text = """g (int64[N,4] ids, float[N,4] mask) => (float[N,3,3] states, float[N,3] pooled) {
        vectors = Gather(table, ids)
        states = Conv(vectors, filters)
        sums = Einsum<equation="nt,ntd->nd">(mask, vectors)
        means = ReduceMean<axes=[2], keepdims=0>(states)
        mixed = MatMul(sums, weight)
        both = Add(mixed, means)
        pooled = Tanh(both)
    }"""
    return imported(text, table=(5, 4), filters=(3, 4, 2), weight=(4, 3))


def from_pytorch():
    torch = importlib.import_module("torch")

    class Backbone(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.mix = torch.nn.Embedding(5, 4), torch.nn.Linear(4, 3)
            self.filters = torch.nn.Conv1d(4, 3, 2)

        def forward(self, ids, mask):
            vectors = self.table(ids)
            states = self.filters(vectors)
            pooled = self.mix((vectors * mask[..., None]).sum(1)) + states.mean(2)
            return {"states": states, "pooled": pooled.tanh()}

    torch.manual_seed(0)
    examples = {"ids": torch.tensor(IDS), "mask": torch.tensor(MASK)}
    return importlib.import_module("vktrace.torch").load(Backbone(), (), examples)


def outputs(model):
    found = model(ids=IDS, mask=MASK)
    return dict(zip(("states", "pooled"), found, strict=True)) if isinstance(found, tuple) else found


@pytest.fixture(scope="module", params=[from_onnx, pytest.param(from_pytorch, marks=pytest.mark.download)])
def backbone(request):
    return request.param()


def tuning(backbone, frozen=False):
    node = ModelNode("backbone", backbone, DATA.select(INPUTS), frozen=frozen)
    head = ModelNode("head", layers.Dense(), node.select("pooled"))
    loss = AppliedLoss("error", optim.squared_error, head)
    return ModelGraph([DATA, node, head, loss, Sampler("rows", DATA, 8)], optimizer=optim.adam(0.05))


def test_training_matches_one_plain_function(backbone):
    graph, optimizer = tuning(backbone), optim.adam(0.05)
    trained = backbone, graph.weights("head")[0]
    state = optimizer.init(trained)

    @vktrace.jit
    def step(trained, state):
        def loss(trained):
            model, head = trained
            pooled = outputs(model)["pooled"]
            return ((pooled @ head["weight"] + head["bias"] - Y) ** 2).mean()

        value, gradients = vktrace.value_and_grad(loss)(trained)
        updates, state = optimizer.update(gradients, state, trained)
        return optim.apply_updates(trained, updates), state, value

    for _ in range(3):
        trained, state, value = step(trained, state)
        assert_allclose(graph.train_step(DATA.batch())["error"], value, rtol=1e-5)
    assert_trees_close(graph.weights("backbone")[0], dict(trained[0].weights))
    assert all(not np.allclose(x, backbone.weights[name]) for name, x in trained[0].weights.items())
    assert_trees_close(graph.build(reset=True).weights("backbone")[0], dict(backbone.weights), tolerance=0)


def test_a_step_is_one_submission(backbone, device):
    graph = tuning(backbone)
    for _ in range(2):
        float(graph.train_step(DATA.batch())["total"])
    before = dataclasses.replace(device.counters)
    vktrace.block_until_ready(graph.train_step(DATA.batch()))
    assert (device.counters.submissions - before.submissions, device.counters.recordings) == (
        1,
        before.recordings,
    )


@pytest.fixture
def repeatable_scatters(device):
    """The gradient of the table is a scatter, whose atomics otherwise add in any order."""
    with contextlib.closing(device.sibling(deterministic=True)) as strict, vktrace.default_device(strict):
        yield


def test_it_freezes_saves_and_resumes(backbone, repeatable_scatters, tmp_path):
    graph = tuning(backbone, frozen=True)
    before = snapshot(graph)
    graph.fit("rows", progress=False)
    assert changed(before, graph) == {"head"}
    graph.unfreeze()
    graph.fit("rows", progress=False)
    graph.save(tmp_path)
    loaded = ModelGraph.load(tmp_path, {"data": DATA, "backbone": backbone})
    assert loaded.fit("rows", progress=False) == graph.fit("rows", progress=False)
    assert snapshot(loaded) == snapshot(graph) and changed(before, graph) == {"backbone", "head"}


def test_a_dict_is_predicted_drawn_and_selected_from(backbone):
    graph = tuning(backbone)
    graph.add_node(
        ModelNode(
            "sum", lambda x: x["p"] + x["s"][:, 0], graph["backbone"].select({"p": "pooled", "s": "states"})
        )
    )
    expected = outputs(backbone)
    assert_trees_close(graph.predict("backbone"), dict(expected))
    assert_allclose(graph.predict("sum"), expected["pooled"] + expected["states"][:, 0], atol=1e-5)
    assert graph.output_type("backbone")["states"].shape == (3, 3) and "i32" in graph.visualize()
    with pytest.raises(vktrace.VktraceError, match="pick it from the dict"):
        graph.add_node(ModelNode("other", layers.Dense(1), "backbone"))


def test_a_model_with_two_inputs_asks_for_a_dict():
    with pytest.raises(vktrace.VktraceError, match=r"inputs \['ids', 'mask'\], but got one array"):
        ModelGraph([DATA, ModelNode("m", from_onnx(), DATA.select("tokens"))]).build()


@pytest.mark.download
def test_a_pytorch_model_trains_and_keeps_statistics_as_in_pytorch(tmp_path):
    torch = importlib.import_module("torch")
    module = torch.nn.Sequential(torch.nn.Linear(4, 2, bias=False), torch.nn.BatchNorm1d(2))
    x, optimizer = torch.tensor(MASK), torch.optim.SGD(module.parameters(), 0.1)
    model = importlib.import_module("vktrace.torch").load(module, x)
    nodes = [DATA, ModelNode("m", model, DATA.select("mask")), AppliedLoss("error", optim.squared_error, "m")]
    graph = ModelGraph(nodes, optimizer=optim.sgd(0.1))
    for _ in range(2):
        graph.train_step(DATA.batch())
        graph.save(tmp_path)
        graph = ModelGraph.load(tmp_path, {"data": DATA, "m": model})
        optimizer.zero_grad()
        ((module(x) - torch.tensor(Y)) ** 2).mean().backward()
        optimizer.step()
    params, state = graph.weights("m")
    assert_trees_close({**params, **state}, {name: y.numpy() for name, y in module.state_dict().items()})
    assert_allclose(graph.predict("m"), module.eval()(x).detach().numpy(), atol=1e-5)


def linear():
    return imported("g (float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }", w=(3, 2))


def test_it_trains_inside_sequential():
    data, model = table(), linear()
    node = ModelNode("m", layers.Sequential(model, nn.tanh), data.select("a"), optimizer=optim.sgd(0.1))
    graph = ModelGraph([data, node, AppliedLoss("error", optim.squared_error, node)])
    assert_array_equal(graph.weights(node)[0][0]["w"], model.weights["w"])
    graph.train_step(data.batch())
    assert not np.allclose(graph.weights(node)[0][0]["w"], model.weights["w"])


def test_a_checkpoint_of_version_1_has_an_imported_model_as_a_function(tmp_path):
    data, model = table(), linear()
    head = ModelNode("head", layers.Dense(2), "m")
    nodes = [data, ModelNode("m", lambda x: model(x), data.select("a")), head, Sampler("rows", data, 8)]
    graph = ModelGraph([*nodes, AppliedLoss("error", optim.squared_error, head)], optimizer=optim.adam(0.1))
    graph.fit("rows", progress=False)
    graph.save(tmp_path)
    index = json.loads((tmp_path / "graph.json").read_text())
    del index["trained"], index["estimators"], index["nodes"][0]["fields"], index["nodes"][0]["splits"]
    index["nodes"][1]["settings"]["optimizer"] = index["optimizer"]
    (tmp_path / "graph.json").write_text(json.dumps({**index, "version": 1}))
    loaded = ModelGraph.load(tmp_path, {"data": data, "m": model})
    assert loaded.fit("rows", progress=False) == graph.fit("rows", progress=False)


def test_an_optimiser_needs_weights_to_train():
    with pytest.raises(ValueError, match=r"'m'.* has an optimiser, but no weights"):
        ModelGraph([DATA, ModelNode("m", nn.relu, DATA.select("mask"), optimizer=optim.sgd(0.1))]).build()


def test_a_last_layer_takes_its_width_from_its_target():
    data = FeatureSet("data", {"x": MASK}, {"wide": Y, "number": Y[:, 0], "class": IDS[:, 0]})

    def shape(target):
        node = ModelNode("m", layers.Sequential(layers.Dense(3), layers.Dense(), nn.tanh), data)
        return (
            ModelGraph([data, node, AppliedLoss("error", optim.l2_loss, node, target)]).output_type("m").shape
        )

    assert [shape(target) for target in ("wide", "number", data.select("x"))] == [(2,), (), (4,)]
    with pytest.raises(ValueError, match="how many classes"):
        shape("class")
    with pytest.raises(ValueError, match="Dense needs `features`"):
        layers.Dense().init(vktrace.random.key(0), MASK)
