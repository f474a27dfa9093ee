"""Training a model graph: as a whole, in stages, and frozen in part."""

import dataclasses

import numpy as np
import optax
import pytest

import vktrace
import vktrace.numpy as jnp
from tests.stages.graphs import assert_trees_close, chain, changed, fusion, fusion_nodes, snapshot, table
from vktrace import layers, optim
from vktrace.stages import AppliedLoss, Batch, ModelGraph, ModelNode, Sampler

DATA = table()
BATCH = DATA.batch(range(8))
A, Y = BATCH.features["a"], BATCH.targets["y"]


def dense(params, x):
    return x @ params["weight"] + params["bias"]


def params_of(graph, *labels):
    return vktrace.device_get({label: graph.weights(label)[0] for label in labels})


def descended(params, x, output_gradient, rate):
    """One step of a dense layer, by hand."""
    weight, bias = x.T @ output_gradient, output_gradient.sum(0)
    return {"weight": params["weight"] - rate * weight, "bias": params["bias"] - rate * bias}


def test_graph_wise_training_matches_one_plain_function():
    optimizer = optim.chain(optim.clip_by_global_norm(0.5), optim.adam(optim.linear_schedule(0.1, 0.01, 4)))
    graph = fusion(DATA, optimizer)
    graph.add_node(AppliedLoss("rebuild", optim.absolute_error, "left", DATA.select("b"), weight=0.3))
    params = params_of(graph, "left", "right", "head")

    def loss(params, a, b, y):
        left = jnp.tanh(dense(params["left"][0], a))
        output = dense(params["head"], jnp.concatenate([left, dense(params["right"], b)], 1))
        return jnp.mean((output - y) ** 2) + 0.3 * jnp.mean(abs(left - b))

    @vktrace.jit
    def step(params, state, *batch):
        value, gradients = vktrace.value_and_grad(loss)(params, *batch)
        updates, state = optimizer.update(gradients, state, params)
        return optim.apply_updates(params, updates), state, value

    state = optimizer.init(params)
    for batch in [*graph.batches("batches", 0), *graph.batches("batches", 1)]:
        params, state, value = step(params, state, *batch.features.values(), batch.targets["y"])
        assert float(graph.train_step(batch)["total"]) == pytest.approx(float(value), rel=1e-5)
    assert_trees_close(params_of(graph, *params), params)


def test_a_step_is_one_submission_of_a_cached_command_buffer(device):
    graph = chain(DATA)
    vktrace.block_until_ready(graph.train_step(BATCH))
    before = dataclasses.replace(device.counters)
    for _ in range(3):
        vktrace.block_until_ready(graph.train_step(BATCH))
    after = device.counters
    assert (after.submissions - before.submissions, after.recordings) == (3, before.recordings)


def two_stages(**graph_options):
    nodes = [
        DATA,
        ModelNode("first", layers.Dense(2), DATA.select("a"), optimizer=optim.sgd(0.1)),
        ModelNode("second", layers.Dense(2), "first", optimizer=optim.sgd(0.3)),
        AppliedLoss("early", optim.l2_loss, "first", weight=2),
        AppliedLoss("late", optim.l2_loss, "second"),
    ]
    return ModelGraph(nodes, **graph_options).build()


@pytest.mark.parametrize("graph_wise", [False, True])
def test_gradients_cross_a_stage_only_under_a_graph_optimiser(graph_wise):
    graph = two_stages(optimizer=optim.sgd(9.0) if graph_wise else None)
    first, second = params_of(graph, "first", "second").values()
    hidden = dense(first, A)
    late = (dense(second, hidden) - Y) / Y.size
    early = 2 * (hidden - Y) / Y.size + graph_wise * late @ second["weight"].T
    graph.train_step(BATCH)
    expected = {"first": descended(first, A, early, 0.1), "second": descended(second, hidden, late, 0.3)}
    assert_trees_close(params_of(graph, *expected), expected)


def test_a_step_may_use_some_losses_only():
    graph = two_stages()
    before = snapshot(graph)
    assert list(graph.train_step(BATCH, losses="early")) == ["early", "total"]
    assert changed(before, graph) == {"first"}


def test_a_loss_of_weight_zero_is_only_reported():
    graph, plain = fusion(DATA), fusion(DATA)
    graph.add_node(AppliedLoss("nan", lambda output, y: output * jnp.nan, "head", weight=0))
    assert np.isnan(float(graph.train_step(BATCH)["nan"]))
    plain.train_step(BATCH)
    assert_trees_close(params_of(graph, "left", "head"), params_of(plain, "left", "head"))


def test_a_frozen_node_stays_bit_for_bit_and_passes_gradients_on():
    graph = chain(DATA)
    graph.train_step(BATCH)
    graph.freeze("middle")
    before = snapshot(graph)
    graph.train_step(BATCH)
    assert changed(before, graph) == {"first", "head"} and graph["middle"].frozen
    statistics = np.asarray(graph.weights("middle")[1][1]["mean"])
    graph.unfreeze()
    graph.train_step(BATCH)
    assert not np.array_equal(graph.weights("middle")[1][1]["mean"], statistics)


def test_a_frozen_nodes_own_gradient_is_never_computed():
    class Scale(layers.Layer):
        def init(self, key, x):
            return jnp.ones(3), {}

        def apply(self, params, state, x, *, training=False, key=None):
            # Reverse mode cannot pass through this loop, so asking for the gradient of `params` raises.
            return x * vktrace.lax.while_loop(lambda p: p[0] < 2, lambda p: 2 * p, params), state

    graph = fusion(DATA)
    graph.insert_node_after(ModelNode("scale", Scale(), frozen=True), "left")
    before = snapshot(graph)
    graph.train_step(BATCH)
    assert changed(before, graph) == {"left", "right", "head"}
    graph.unfreeze("scale")
    with pytest.raises(vktrace.VktraceError, match="while"):
        graph.train_step(BATCH)


def test_momentum_waits_for_a_frozen_node():
    graph, steady = (fusion(DATA, optim.sgd(0.1, momentum=0.9)) for _ in range(2))
    for each in (graph, steady):
        each.train_step(BATCH)
    graph.freeze()
    graph.unfreeze("head")
    graph.unfreeze()
    for each in (graph, steady):
        each.train_step(BATCH)
    assert snapshot(graph) == snapshot(steady)


def test_adam_starts_afresh_for_a_node_that_joins_late():
    graph = fusion(DATA, optim.adam(0.01))
    graph.freeze("right")
    graph.fit("batches", 3, progress=False)
    graph.unfreeze("right")
    before = params_of(graph, "right")["right"]["weight"]
    graph.train_step(BATCH)
    # Adam's first step has the length of the learning rate, whatever the gradient.
    np.testing.assert_allclose(abs(graph.weights("right")[0]["weight"] - before), 0.01, rtol=1e-3)


def test_another_optimiser_starts_from_a_fresh_state():
    graph = fusion(DATA, optim.adam(0.5))
    graph.fit("batches", progress=False)
    graph.set_optimizer(optim.adam(0.01))
    before = params_of(graph, "right")["right"]["weight"]
    graph.train_step(BATCH)
    np.testing.assert_allclose(abs(graph.weights("right")[0]["weight"] - before), 0.01, rtol=1e-3)


def test_evaluating_changes_no_state():
    graph, untouched = chain(DATA), chain(DATA)
    scores = [float(graph.eval_step(BATCH)["error"]) for _ in range(2)]
    graph.forward(BATCH)
    graph.evaluate("batches")
    for each in (graph, untouched):
        each.train_step(BATCH)
    assert scores[0] == scores[1] and snapshot(graph) == snapshot(untouched)


def test_dropout_draws_a_new_mask_in_each_step():
    graph = chain(DATA, optim.sgd(0.0))
    assert len({float(graph.train_step(BATCH)["total"]) for _ in range(3)}) == 3


def test_fit_validates_calls_back_and_keeps_a_history(capsys):
    data = table(27).with_splits(train=slice(16), validation=slice(16, 27))
    graph, seen = fusion(data), []
    training, validation = (Sampler("s", data, 8, split=split) for split in data.splits)
    callbacks = [lambda graph, record: record["epoch"] == 4, lambda graph, record: seen.append(graph.steps)]
    records = graph.fit(training, 9, validation=validation, callbacks=callbacks)
    assert seen == [2, 4, 6, 8] and "Epoch 4/9" in capsys.readouterr().err
    assert list(records[0]) == ["epoch", "error", "total", "val_error", "val_total"]
    assert records[-1]["error"] < records[0]["error"] / 2
    # Batches of 8 and 3 must count by their rows.
    output = graph.forward(data.batch("validation"))["head"]
    assert records[-1]["val_error"] == pytest.approx(
        np.mean(np.square(output.value - output.targets["y"])), 1e-5
    )
    more = graph.fit(training, progress=False)
    assert more[0]["epoch"] == 5 and graph.history == records + more and not capsys.readouterr().err


def test_a_callback_may_freeze_nodes():
    graph, before = fusion(DATA), {}

    def freeze(graph, record):
        if record["epoch"] == 1:
            graph.freeze("left")
            before.update(snapshot(graph))

    graph.fit("batches", 2, callbacks=[freeze], progress=False)
    assert changed(before, graph) == {"right", "head"}


def test_one_graph_runs_on_every_fold():
    graph = fusion(DATA)
    sampler = Sampler("s", "data", 8, split="train")
    for fold in DATA.folds(2):
        graph.build(reset=True).fit(sampler, data=fold, progress=False)
        separate = fusion(fold)
        separate.fit(sampler, progress=False)
        assert snapshot(graph) == snapshot(separate)


def test_weights_can_be_set_if_they_fit():
    graph = fusion(DATA)
    graph.set_weights("head", {"weight": np.zeros((6, 2)), "bias": np.array([1.0, 2.0])})
    assert graph.forward(BATCH)["head"].value.tolist() == [[1, 2]] * 8
    with pytest.raises(ValueError, match=r"'bias'\] is f32\[1\], but must be f32\[2\]"):
        graph.set_weights("head", {"weight": np.zeros((6, 2)), "bias": np.zeros(1)})


def test_training_that_cannot_work_says_why():
    with pytest.raises(ValueError, match="'head' has a loss, but no optimiser"):
        ModelGraph(fusion_nodes(DATA)).train_step(BATCH)
    with pytest.warns(UserWarning, match=r"No gradient reaches \['left', 'right'\]"):
        ModelGraph(fusion_nodes(DATA, optimizer=optim.sgd(0.1))).train_step(BATCH)
    graph = fusion(DATA)
    graph.freeze()
    with pytest.raises(ValueError, match="Nothing would be trained"):
        graph.train_step(BATCH)


def test_forward_can_be_differentiated_and_exported_even_before_the_graph_is_built():
    graph = ModelGraph([DATA, ModelNode("m", layers.Dense(2), DATA.select("a"))])

    def predict(a):
        return graph.forward(Batch({"a": a}))["m"].value

    slope = vktrace.grad(lambda a: predict(a).sum())(A)
    params = params_of(graph, "m")["m"]
    assert_trees_close(slope, np.tile(params["weight"].sum(1), (len(A), 1)))
    assert_trees_close(vktrace.export(predict, A)(A), dense(params, A))


@pytest.mark.parametrize(
    "change",
    [
        lambda graph: graph.train_step(BATCH),
        lambda graph: graph.fit("batches", progress=False),
        lambda graph: graph.set_weights("head", *graph.weights("head")),
    ],
)
def test_a_traced_function_cannot_change_the_weights(change):
    graph = fusion(DATA)
    before = snapshot(graph)
    with pytest.raises(vktrace.errors.GraphError, match="cannot run inside `jit`"):
        vktrace.jit(lambda: change(graph))()
    assert not changed(before, graph)


def test_setting_the_same_optimiser_again_starts_it_afresh():
    optimizer = optim.sgd(0.1, momentum=0.9)
    same, other = fusion(DATA, optimizer), fusion(DATA, optimizer)
    for graph, following in (same, optimizer), (other, optim.sgd(0.1, momentum=0.9)):
        graph.train_step(BATCH)
        graph.set_optimizer(following)
        graph.train_step(BATCH)
    assert snapshot(same) == snapshot(other)


def test_editing_the_trees_from_weights_leaves_the_graph_alone():
    graph = chain(DATA)
    before = snapshot(graph)
    params, state = graph.weights("middle")
    params[1]["bias"], state[1]["mean"] = jnp.ones(3), jnp.ones(3)
    assert not changed(before, graph)


def test_mistakes_in_a_fit_are_reported_before_any_step():
    graph = fusion(DATA)
    graph.add_node(AppliedLoss("val_error", optim.absolute_error, "head"))
    with pytest.raises(vktrace.errors.GraphError, match=r"overwrite the losses \['val_error'\]"):
        graph.fit("batches", validation="batches", progress=False)
    with pytest.raises(vktrace.errors.ArgumentError, match="A callback is a function"):
        graph.fit("batches", callbacks=[None], progress=False)
    with pytest.raises(vktrace.errors.GraphError, match="must be vktrace's, not a optax"):
        graph.set_optimizer(optax.sgd(0.1))
    assert graph.steps == 0
    assert len(graph.fit("batches", 3, callbacks=lambda graph, record: True, progress=False)) == 1
