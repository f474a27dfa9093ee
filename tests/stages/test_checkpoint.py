"""Saving and loading."""

import copy
import json
import os
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import vktrace
import vktrace.numpy as jnp
from tests.stages.graphs import chain, fusion, inputs_of, snapshot, table
from vktrace import layers, optim
from vktrace.stages import AppliedLoss, ConcatNode, MergeNode, ModelGraph, ModelNode, Sampler

DATA = table()
BATCH = DATA.batch(range(8))


def edit(folder, change):
    index = json.loads((folder / "graph.json").read_text())
    change(index)
    (folder / "graph.json").write_text(json.dumps(index))


def test_a_checkpoint_is_versioned_json_and_safetensors(tmp_path):
    graph = fusion(DATA)
    graph.save(tmp_path)
    graph.train_step(BATCH)
    graph.save(tmp_path)
    index = json.loads((tmp_path / "graph.json").read_text())
    assert index["version"] == 2 and {path.name for path in tmp_path.iterdir()} == {
        "graph.json",
        index["arrays"],
    }
    saved = load_file(tmp_path / index["arrays"])[f"weights/{graph['head'].id}/[0]['bias']"]
    assert saved.tolist() == graph.weights("head")[0]["bias"].tolist()


def test_saving_into_a_folder_of_links_spares_the_original(tmp_path):
    graph, original, links = fusion(DATA), tmp_path / "original", tmp_path / "links"
    graph.save(original)
    before = snapshot(graph)
    links.mkdir()
    for file in original.iterdir():
        (links / file.name).symlink_to(file)
    graph.train_step(BATCH)
    graph.save(links)
    assert snapshot(ModelGraph.load(original)) == before
    assert snapshot(ModelGraph.load(links)) == snapshot(graph)


def test_a_checkpoint_needs_no_other_package(tmp_path, monkeypatch):
    for name in ("safetensors", "safetensors.numpy"):
        monkeypatch.setitem(sys.modules, name, None)
    graph = fusion(DATA)
    graph.save(tmp_path)
    assert snapshot(ModelGraph.load(tmp_path)) == snapshot(graph)


def test_resumed_training_continues_exactly(tmp_path):
    schedule = optim.piecewise_constant_schedule(0.05, {5: 0.5})
    graph = chain(DATA, optim.chain(optim.clip_by_global_norm(1.0), optim.adamw(schedule)))
    graph.fit("batches", progress=False)
    graph.freeze("first")
    graph.rename("middle", "centre")
    graph.save(tmp_path)
    loaded = ModelGraph.load(tmp_path, {"data": table()})
    assert loaded["first"].frozen and [node.id for node in loaded] == [node.id for node in graph]
    for each in (graph, loaded):
        each.unfreeze()
        each.fit("batches", 2, progress=False)
    assert snapshot(loaded) == snapshot(graph) and loaded.history == graph.history


def test_an_interrupted_epoch_is_taken_up_where_it_stopped(tmp_path, monkeypatch):
    graph, steady = chain(DATA), chain(DATA)
    fetch = type(DATA).batch

    def interrupt(data, rows):
        if graph.steps == 3:
            raise KeyboardInterrupt
        return fetch(data, rows)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(DATA), "batch", interrupt)
        graph.fit("batches", 2, progress=False)
    graph.save(tmp_path)
    loaded = ModelGraph.load(tmp_path, {"data": DATA})
    loaded.fit("batches", progress=False)
    steady.fit("batches", 2, progress=False)
    assert snapshot(loaded) == snapshot(steady)
    graph.fit("batches", progress=False)
    assert loaded.history == graph.history == steady.history


def test_an_interruption_while_waiting_for_the_last_losses_repeats_no_step(monkeypatch):
    graph, steady = chain(DATA), chain(DATA)

    def interrupt(array):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(jnp.zeros(())), "__float__", interrupt)
        graph.fit("batches", progress=False)
    assert graph.fit("batches", progress=False) == steady.fit("batches", progress=False)
    assert snapshot(graph) == snapshot(steady)


def test_a_graph_loads_without_its_data_and_with_every_setting(tmp_path):
    data = DATA.split(train=0.5, test=0.5)
    graph = fusion(data)
    graph.add_node(ConcatNode("wide", ["left", "head"], pad="constant", pad_value=-np.inf, targets="head"))
    graph.add_node(AppliedLoss("rebuild", optim.huber_loss, "left", data.select("a"), weight=0.5))
    graph.add_node(Sampler("test", data, 3, split="test", drop_last=True, seed=4))
    graph.save(tmp_path)
    loaded = ModelGraph.load(tmp_path)
    assert loaded.forward(BATCH)["wide"].value.tolist() == graph.forward(BATCH)["wide"].value.tolist()
    assert float(loaded.eval_step(BATCH)["total"]) == float(graph.eval_step(BATCH)["total"])
    with_data = ModelGraph.load(tmp_path, {"data": table()})
    ids = [[batch.sample_ids.tolist() for batch in each.batches("test")] for each in (graph, with_data)]
    assert ids[0] == ids[1]


def test_what_json_cannot_describe_is_handed_in_by_label(tmp_path):
    class Product(MergeNode):
        def merge(self, values):
            return values[0] * values[1]

    def loss(output, y):
        return (output - y) ** 4

    model, optimizer = layers.Sequential(layers.Dense(3), jnp.sin), optim.sgd(lambda step: 0.01)
    graph = fusion(DATA, optimizer)
    graph.replace_node("left", ModelNode("left", model))
    graph.replace_node("join", Product("join"), reinitialize="head")
    graph.replace_node("error", AppliedLoss("error", loss, "head"))
    graph.save(tmp_path)
    with pytest.raises(ValueError, match=r"could not describe \['left', 'join', 'error'\]"):
        ModelGraph.load(tmp_path)
    supply = {"left": model, "join": Product("any"), "error": loss}
    with pytest.raises(ValueError, match="optimizer="):
        ModelGraph.load(tmp_path, supply)
    with pytest.raises(ValueError, match=r"'left'.*do not fit"):
        ModelGraph.load(tmp_path, {**supply, "left": layers.Dense(3)}, optimizer=optimizer)
    loaded = ModelGraph.load(tmp_path, supply, optimizer=optimizer)
    for each in (graph, loaded):
        each.train_step(BATCH)
    assert snapshot(loaded) == snapshot(graph) and inputs_of(loaded, "join") == ["left", "right"]


def test_bfloat16_weights_survive(tmp_path):
    class Half(layers.Layer):
        def init(self, key, x):
            return jnp.full(3, 1.5, jnp.bfloat16), {}

        def apply(self, params, state, x, *, training=False, key=None):
            return x * params, state

    ModelGraph([DATA, ModelNode("half", Half(), DATA.select("a"))]).save(tmp_path)
    params, _ = ModelGraph.load(tmp_path, {"half": Half()}).weights("half")
    assert params.dtype == jnp.bfloat16 and params.tolist() == [1.5] * 3


@pytest.mark.parametrize("failing", [".safetensors", ".json"])
def test_a_failed_save_leaves_the_last_checkpoint(tmp_path, monkeypatch, failing):
    graph, replace = fusion(DATA), os.replace
    graph.save(tmp_path)
    before = snapshot(graph)
    graph.train_step(BATCH)

    def fail(source, target):
        if str(target).endswith(failing):
            raise OSError("No space left")
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", fail)
        graph.save(tmp_path)
    assert snapshot(ModelGraph.load(tmp_path)) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit(folder, lambda index: index.update(version=3)), "version 3"),
        (lambda folder: edit(folder, lambda index: index.pop("nodes")), "not a valid model graph"),
        (
            lambda folder: edit(folder, lambda index: index.update(arrays="../other")),
            "no file of a checkpoint",
        ),
        (lambda folder: edit(folder, lambda index: index["optimizer"].update(call="print")), "does not have"),
        (lambda folder: (folder / "graph.json").write_text("{"), "not a valid model graph"),
        (lambda folder: next(folder.glob("*.safetensors")).write_bytes(b"short"), "is damaged"),
    ],
)
def test_a_bad_checkpoint_is_refused(tmp_path, damage, message):
    fusion(DATA).save(tmp_path)
    damage(tmp_path)
    with pytest.raises(vktrace.VktraceError, match=message):
        ModelGraph.load(tmp_path)


def test_splits_survive_loading_and_saving_without_the_data(tmp_path):
    fusion(DATA.with_splits(test=[1, 5])).save(tmp_path)
    ModelGraph.load(tmp_path).save(tmp_path)
    assert ModelGraph.load(tmp_path, {"data": DATA})["data"].indices("test").tolist() == [1, 5]


def test_copying_a_graph_points_to_save_and_load():
    with pytest.raises(vktrace.VktraceError, match="use `save` and `load`"):
        copy.deepcopy(chain())
