"""scikit-learn estimators as stages."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression, LogisticRegression, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import Normalizer, PolynomialFeatures, StandardScaler
from sklearn.tree import DecisionTreeRegressor

from tests.stages.graphs import changed, snapshot, table
from vktrace import layers, optim
from vktrace.stages import AppliedLoss, FeatureSet, ModelGraph, ModelNode, Sampler, ScikitModel

DATA = table(24).with_splits(train=slice(16))
A, Y = DATA.features["a"], DATA.targets["y"]
SAMPLER = Sampler("batches", "data", 8, split="train", shuffle=False)


def alone(estimator, data=DATA):
    return ModelGraph([data, ModelNode("m", estimator, data.select("a"))])


def test_a_transformer_is_fitted_on_the_training_split_and_feeds_a_vktrace_head():
    graph = alone(PCA(2))
    graph.add_node(ModelNode("head", layers.Dense(2), "m", optimizer=optim.sgd(0.1)))
    graph.add_node(AppliedLoss("error", optim.squared_error, "head"))
    with pytest.raises(ValueError, match="has not been fitted"):
        graph.train_step(DATA.batch("train"))
    history = graph.fit(SAMPLER, 3, progress=False)
    assert_allclose(graph.forward(DATA.batch())["m"].value, PCA(2).fit(A[:16]).transform(A), atol=1e-5)
    assert history[-1]["error"] < history[0]["error"]


def test_an_estimator_is_fitted_again_as_its_inputs_learn():
    nodes = [
        DATA,
        ModelNode("encoder", layers.Dense(2), DATA.select("a"), optimizer=optim.sgd(0.1)),
        AppliedLoss("error", optim.squared_error, "encoder"),
        ModelNode("probe", LinearRegression(), "encoder"),
    ]
    graph = ModelGraph(nodes)
    graph.fit(SAMPLER, 2, progress=False)
    outputs = graph.forward(DATA.batch())
    codes = np.asarray(outputs["encoder"].value)
    assert_allclose(
        outputs["probe"].value, LinearRegression().fit(codes[:16], Y[:16]).predict(codes), atol=1e-4
    )


def test_partial_fit_learns_batch_by_batch_and_resumes_exactly(tmp_path):
    # The first batch lacks the last class.
    data = FeatureSet("data", {"a": A}, {"kind": np.arange(24) // 6}).with_splits(train=slice(24))
    ours, resumed, theirs = (SGDClassifier("log_loss", random_state=0) for _ in range(3))
    graph = alone(ScikitModel(ours, "predict_proba"), data)
    graph.fit(SAMPLER, progress=False)
    graph.save(tmp_path)
    graph = ModelGraph.load(tmp_path, {"data": data, "m": ScikitModel(resumed, "predict_proba")})
    graph.fit(SAMPLER, progress=False)
    for rows in 2 * np.split(np.arange(24), 3):
        theirs.partial_fit(A[rows], data.targets["kind"][rows], classes=range(4))
    assert_array_equal(resumed.coef_, theirs.coef_)
    assert_allclose(graph.forward(data.batch())["m"].value, theirs.predict_proba(A), atol=1e-6)


def test_estimators_follow_each_other():
    graph = alone(StandardScaler())
    graph.add_node(ModelNode("wide", ScikitModel(PolynomialFeatures(2), output_shape=[10]), "m"))
    graph.add_node(ModelNode("cluster", ScikitModel(KMeans(2, random_state=0), "predict"), "wide"))
    graph.fit(SAMPLER, progress=False)
    assert set(graph.forward(DATA.batch())["cluster"].value.tolist()) == {0, 1}


@pytest.mark.parametrize("frozen", [False, True])
def test_a_fitted_transformer_stays_as_it_is_under_a_graph_optimiser_and_gradients_stop_at_it(frozen):
    scaler = StandardScaler().fit(A)
    nodes = [
        DATA,
        ModelNode("before", layers.Dense(3), DATA.select("a")),
        ModelNode("scaler", scaler, "before", frozen=frozen),
        ModelNode("after", layers.Dense(2), "scaler"),
        AppliedLoss("error", optim.squared_error, "after"),
    ]
    graph = ModelGraph(nodes, optimizer=optim.adamw(0.1))
    before = snapshot(graph)
    with pytest.warns(UserWarning, match=r"No gradient reaches \['before'\]"):
        graph.train_step(DATA.batch("train"))
        graph.fit(SAMPLER, progress=False)
    assert changed(before, graph) == {"after"} and scaler.n_samples_seen_ == 24


def test_under_a_graph_optimiser_a_new_transformer_is_fitted_once_and_a_predictor_must_be_frozen():
    scaler = StandardScaler()
    graph = alone(make_pipeline(scaler, Normalizer()))
    graph.add_node(ModelNode("head", layers.Dense(2), "m"))
    graph.add_node(AppliedLoss("error", optim.squared_error, "head"))
    graph.set_optimizer(optim.sgd(0.1))
    graph.fit(SAMPLER, 2, progress=False)
    graph.fit(Sampler("all", DATA, 8), progress=False)
    assert_allclose(scaler.mean_, A[:16].mean(0), atol=1e-6)
    with pytest.raises(ValueError, match="mix back ends: ModelNode 'line' runs on scikit-learn"):
        graph.add_node(ModelNode("line", LinearRegression(), "m"))


def test_predict_proba_keeps_its_width_when_the_split_lacks_a_class(tmp_path):
    kinds = np.array([0, 2] * 8 + [1] * 8)
    data = FeatureSet("data", {"a": A}, {"kind": kinds}).with_splits(train=slice(16))
    graph = alone(ScikitModel(LogisticRegression(), "predict_proba"), data)
    graph.fit(SAMPLER, progress=False)
    graph.freeze("m")
    graph.save(tmp_path)
    loaded = ModelGraph.load(tmp_path, {"m": ScikitModel(LogisticRegression(), "predict_proba")})
    expected = np.insert(LogisticRegression().fit(A[:16], kinds[:16]).predict_proba(A), 1, 0, axis=1)
    for each in (graph, loaded):
        assert_allclose(each.predict("m", {"a": A}), expected, atol=1e-6)


def test_an_output_shape_is_found_from_real_rows_and_a_wrong_one_is_reported():
    estimator = PolynomialFeatures()
    assert alone(estimator).output_type("m").shape == (10,) and not hasattr(estimator, "n_features_in_")
    with pytest.raises(ValueError, match="output_shape"):
        alone(estimator, FeatureSet("data", {"a": A[:0]})).build()
    with pytest.raises(ValueError, match=r"gave the shape \(8, 10\)"):
        alone(ScikitModel(PolynomialFeatures(), output_shape=[4])).fit(SAMPLER, progress=False)


def test_an_estimator_that_needs_pickle_is_handed_in_fitted(tmp_path):
    tree = DecisionTreeRegressor()
    graph = alone(tree)
    graph.fit(SAMPLER, progress=False)
    with pytest.warns(UserWarning, match="without pickle"):
        graph.save(tmp_path)
    with pytest.raises(ValueError, match="already fitted"):
        ModelGraph.load(tmp_path, {"m": DecisionTreeRegressor()})
    loaded = ModelGraph.load(tmp_path, {"m": tree})
    assert_allclose(loaded.forward(DATA.batch("train"))["m"].value, Y[:16])


@pytest.mark.parametrize("output_shape", [None, [1]])
def test_fitting_does_not_change_the_shape_that_one_target_column_gives(output_shape):
    data = FeatureSet("data", {"a": A}, {"y": Y[:, :1]}).with_splits(train=slice(16))
    estimator = DecisionTreeRegressor(random_state=0)
    graph = alone(ScikitModel(estimator, output_shape=output_shape), data)
    graph.add_node(ModelNode("head", layers.Dense(1), "m", optimizer=optim.sgd(0.1)))
    graph.add_node(AppliedLoss("error", optim.squared_error, "head"))
    graph.fit(SAMPLER, progress=False)
    graph.freeze("m")
    assert_allclose(graph.forward(data.batch())["m"].value, estimator.predict(A)[:, None], rtol=1e-6)
