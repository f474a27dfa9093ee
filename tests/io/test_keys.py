"""Typed keys in checkpoints, exported functions and model graphs, as saved now and by vktrace 0.1.0."""

from pathlib import Path

import jax
import numpy as np
import pytest

import vktrace
from tests import parity
from tests.io import keyed_models
from vktrace import random
from vktrace.io import load_checkpoint, save_checkpoint
from vktrace.stages import ModelGraph

RELEASED = Path(__file__).with_name("released_keys")
# What vktrace 0.1.0 gave for the epoch after the one that it saved.
NEXT_LOSS = 1.5577853918075562


def assert_keys_equal(ours, theirs):
    assert [str(x.dtype) for x in vktrace.tree.leaves(ours)] == [
        str(x.dtype) for x in jax.tree.leaves(theirs)
    ]
    parity.assert_trees_close(
        vktrace.tree.map(random.key_data, ours), jax.tree.map(jax.random.key_data, theirs)
    )


@pytest.mark.parametrize("name", ["keys.safetensors", "keys.npz"])
def test_checkpoints_hold_keys(name, tmp_path):
    tree = keyed_models.keyed_tree(vktrace)
    save_checkpoint(tmp_path / name, tree)
    for path in (RELEASED / name, tmp_path / name):
        for options in ({}, {"like": tree}, {"like": vktrace.eval_shape(lambda: tree)}, {"dtype": "float16"}):
            assert_keys_equal(load_checkpoint(path, **options), keyed_models.keyed_tree(jax))


def test_raw_keys_are_not_like_typed_ones():
    raw = vktrace.tree.map(random.key_data, keyed_models.keyed_tree(vktrace))
    with pytest.raises(vktrace.VktraceError, match=r"'one' is keys \[\], not integers \[2\]"):
        load_checkpoint(RELEASED / "keys.npz", like=raw)


def test_a_released_export_with_keys_inside_runs():
    words = np.uint32([3, 4])
    parity.assert_trees_close(vktrace.load(RELEASED / "draws.vktrace")(words), keyed_models.draws(jax)(words))


def test_an_export_takes_holds_and_returns_keys(tmp_path):
    def function_in(m):
        held = m.random.key(2), m.random.split(m.random.key(3))

        def function(keys):
            last, seen = m.lax.scan(lambda key, own: (m.random.split(own)[1], key), held[0], keys)
            return {"last": last, "seen": seen, "held": held, "blank": m.numpy.zeros_like(keys)}

        return function

    keys = random.split(random.key(1), 3)
    vktrace.export(function_in(vktrace), keys).save(tmp_path / "f.vktrace")
    loaded = vktrace.load(tmp_path / "f.vktrace")
    assert_keys_equal(loaded(keys), function_in(jax)(jax.random.split(jax.random.key(1), 3)))
    with pytest.raises(vktrace.VktraceError, match=r"key<fry>\[3\], but got u32\[3,2\]"):
        loaded(random.key_data(keys))


def test_model_graphs_resume_with_keys_in_their_state(tmp_path):
    graph = keyed_models.model_graph()
    keyed_models.next_loss(graph)
    graph.save(tmp_path)
    for folder in (RELEASED / "graph", tmp_path):
        loaded = ModelGraph.load(folder, supply=keyed_models.supply(), optimizer=keyed_models.NOISY_SGD)
        assert keyed_models.next_loss(loaded) == pytest.approx(NEXT_LOSS, rel=1e-5)
