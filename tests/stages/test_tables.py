"""Data frames: their dtypes and gaps, estimators that read them, joins, and predictions."""

import warnings

import numpy as np
import pandas
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier

import vktrace
import vktrace.numpy as jnp
from vktrace import layers, nn, optim
from vktrace.stages import AppliedLoss, Batch, ConcatNode, FeatureSet, ModelGraph, ModelNode, Sampler

FRAME = pandas.DataFrame(
    {
        "age": np.arange(8.0),
        "member": [True, False] * 4,
        "visits": pandas.array(range(8), "Int64"),
        "floor": pandas.Categorical([1, 2, 3, 1] * 2),
        "income": pandas.array([1, 2, 3, 4, 5, None, 7, 8], "Int64"),
        "town": pandas.Categorical(["x", "y", "y", "x", "x", "y", None, "z"]),
        "note": ["good day", "bad day"] * 4,
    }
)
NUMERIC = ["age", "member", "visits", "floor"]
Y = {"y": np.linspace(0, 1, 8, dtype=np.float32)[:, None]}


def regression(data, *stages):
    head = ModelNode("head", layers.Dense(1), stages[-1] if stages else data)
    loss = AppliedLoss("error", optim.squared_error, head)
    sampler = Sampler("rows", data, 4, split=next(iter(data.splits), None), shuffle=False)
    return ModelGraph([data, *stages, head, loss, sampler], optimizer=optim.sgd(0.01))


def echo(data):
    return ModelGraph([data, ModelNode("m", nn.identity, data)])


class Interchanged:
    def __init__(self, frame):
        self.frame = frame

    def __dataframe__(self, **options):
        with warnings.catch_warnings(action="ignore"):
            return self.frame.__dataframe__(**options)


@pytest.mark.parametrize("wrap", [lambda frame: frame, lambda frame: {"x": frame}, Interchanged])
def test_mixed_numbers_reach_a_network_in_the_order_of_their_columns(wrap):
    data = FeatureSet("data", wrap(FRAME[NUMERIC]))
    assert data.column_names.get("x", list(data.features)) == NUMERIC
    expected = FRAME[NUMERIC].astype(float).to_numpy()
    assert_array_equal(echo(data).predict("m"), expected)
    for reordered in (wrap(FRAME[NUMERIC[::-1]]), FRAME[FRAME.columns[::-1]]):
        assert_array_equal(echo(data).predict("m", reordered), expected)


@pytest.mark.parametrize(
    ("features", "targets", "message"),
    [
        (FRAME[["age", "income"]], Y, "feature 'income' has a missing value in row 5"),
        (
            {"x": FRAME[["age", "income"]]},
            Y,
            "column 'income' of the feature 'x' has a missing value in row 5",
        ),
        ({"x": FRAME[["age", "town"]]}, Y, "column 'town' of the feature 'x' has 'x' in row 0, which is not"),
        ({"x": np.array([[1.0, 2]] * 7 + [[3, None]])}, Y, r"'x', at \[1\], has a missing value in row 7"),
        ({"x": FRAME[["age"]].assign(day=np.arange(8).astype("M8[ns]"))}, Y, "'day' .* not a number"),
        (FRAME[NUMERIC], {"y": FRAME[["income"]]}, "target 'y'.* has a missing value in row 5"),
        (FRAME[NUMERIC], {"y": FRAME[["note"]]}, "target 'y'.* has 'good day' in row 0"),
    ],
)
def test_a_gap_or_a_string_that_reaches_a_network_is_named(features, targets, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        regression(FeatureSet("data", features, targets)).fit("rows", progress=False)


def test_a_gap_is_followed_through_transformers_and_merges():
    data = FeatureSet("data", FRAME[["age", "income"]], Y, ids=list("abcdefgh"))
    merge = ConcatNode("both", [data.select(["age"]), data.select(["income"])])
    with pytest.raises(ValueError, match=r"'scale': The column 'income' of its output .* in row 'f'"):
        regression(data, ModelNode("scale", StandardScaler(), data)).fit("rows", progress=False)
    with pytest.raises(ValueError, match="'income' has a missing value in row 'f'"):
        regression(data, merge).fit("rows", progress=False)
    graph = regression(data, merge, ModelNode("fill", SimpleImputer(), merge))
    assert np.isfinite(graph.fit("rows", progress=False)[0]["error"])


def test_a_function_may_fill_gaps_and_a_loss_may_mask_them():
    def fit(fill, loss):
        data = FeatureSet("data", FRAME[["age", "income"]], {"y": FRAME[["income"]]})
        filled = ModelNode("filled", fill, data)
        head = ModelNode("head", layers.Dense(1), filled)
        nodes = [data, filled, head, AppliedLoss("error", loss, head), Sampler("rows", data, 4)]
        return ModelGraph(nodes, optimizer=optim.sgd(0.001)).fit("rows", 2, progress=False)[-1]["error"]

    def masked(x, y):
        return jnp.where(jnp.isnan(y), 0, x - y) ** 2

    assert np.isfinite(fit(jnp.nan_to_num, masked))
    for fill, loss in [(nn.identity, masked), (jnp.nan_to_num, lambda x, y: jnp.nansum((x - y) ** 2))]:
        with pytest.raises(ValueError, match="has a missing value in row 5"):
            fit(fill, loss)


def encoder():
    return make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), make_column_selector(dtype_include="category")),
        (SimpleImputer(), ["income", "age"]),
        (CountVectorizer(), "note"),
    )


@pytest.mark.parametrize("features", [FRAME, {"x": FRAME}])
def test_an_estimator_gets_the_frame_and_the_training_rows_decide_its_width(features):
    data = FeatureSet("data", features, Y).with_splits(train=slice(6))
    graph = regression(data, ModelNode("encode", encoder(), data)).build()
    assert graph.output_type("encode").shape == (12,)
    graph.fit("rows", progress=False)
    assert_allclose(graph.predict("encode"), encoder().fit(FRAME[:6]).transform(FRAME), rtol=1e-6)
    assert graph.weights("head")[0]["weight"].shape == (10, 1)


def test_weights_that_were_set_are_not_dropped_for_another_width():
    data = FeatureSet("data", FRAME, Y).with_splits(train=slice(6))
    graph = regression(data, ModelNode("encode", encoder(), data))
    graph.set_weights("head", {"weight": np.ones((12, 1)), "bias": np.ones(1)})
    with pytest.raises(ValueError, match=r"gives f32\[batch,10\], but \['head'\] have weights for"):
        graph.fit("rows", progress=False)


def test_strings_pass_between_estimators_and_may_be_classes():
    data = FeatureSet("data", FRAME[["town"]], FRAME["note"])
    nodes = [
        ModelNode("fill", SimpleImputer(strategy="constant", fill_value="none"), data),
        ModelNode("encode", OneHotEncoder(), "fill"),
        ModelNode("tree", DecisionTreeClassifier(random_state=0), "encode"),
    ]
    graph = ModelGraph([data, *nodes])
    graph.fit(Sampler("rows", data, 4), progress=False)
    assert graph.predict("fill")[6, 0] == "none" and graph.predict("encode").shape == (8, 4)
    assert graph.predict("tree")[6:].tolist() == ["good day", "bad day"]


def test_a_graph_of_a_frame_is_loaded_without_its_data_or_with_its_columns_in_another_order(tmp_path):
    data = FeatureSet("data", FRAME[NUMERIC], Y)
    graph = regression(data, ModelNode("scale", StandardScaler(), data))
    graph.fit("rows", progress=False)
    graph.save(tmp_path)
    for supply in ({}, {"data": FeatureSet("data", FRAME[NUMERIC[::-1]], Y)}):
        loaded = ModelGraph.load(tmp_path, {"scale": StandardScaler(), **supply})
        assert_array_equal(loaded.predict("head", FRAME), graph.predict("head"))


def test_an_encoder_that_came_fitted_needs_no_data_to_be_loaded(tmp_path):
    fitted = encoder().fit(FRAME)
    data = FeatureSet("data", FRAME, Y)
    graph = regression(data, ModelNode("encode", fitted, data))
    with pytest.warns(UserWarning, match="without pickle"):
        graph.save(tmp_path)
    assert_array_equal(
        ModelGraph.load(tmp_path, {"encode": fitted}).predict("head", FRAME), graph.predict("head")
    )


def test_predictions_follow_the_order_of_the_rows():
    data = FeatureSet("data", FRAME[["age"]]).with_splits(test=[5, 0, 3, 7, 1])
    assert echo(data).predict("m", "test", batch_size=2).tolist() == [5, 0, 3, 7, 1]
    assert echo(data).predict("m", "other", data=data.with_splits(other=[2, 1])).tolist() == [2, 1]
    assert echo(data).predict("m", Batch({"age": [9.0, 8.0, 7.0]}), batch_size=2).tolist() == [9, 8, 7]


LEFT = pandas.DataFrame({"id": list("abcd"), "x": [1.0, 2, 3, 4]})
RIGHT = pandas.DataFrame({"id": list("dcbea"), "z": [40.0, 30, 20, 50, 10]})


def side_by_side(a, b, split=None):
    join = ConcatNode("join", [a.select(["x"]), b.select(["z"])])
    return ModelGraph([a, b, join, Sampler("rows", [a, b], 2, split=split, shuffle=False)])


def test_feature_sets_whose_ids_or_splits_disagree_are_both_named():
    a, b = FeatureSet("a", LEFT), FeatureSet("b", RIGHT[:4])
    for pair, message in [
        ((a.with_splits(train=[0, 1]), b.with_splits(train=[1, 2])), "disagree about the split 'train'"),
        ((FeatureSet("a", LEFT, ids="id"), FeatureSet("b", RIGHT[:4], ids="id")), "row 0 is a in one, and d"),
        ((a, FeatureSet("b", RIGHT[:4][::-1])), "indexes differ"),
    ]:
        with pytest.raises(ValueError, match=f"'a' and FeatureSet 'b' .*{message}"):
            side_by_side(*pair).build()
    with pytest.raises(ValueError, match="sample ids from 'a' and 'b' disagree"):
        side_by_side(a, b).forward({"a": a.batch([0, 1]), "b": b.batch([1, 0])})


def test_an_id_column_joins_feature_sets():
    a = FeatureSet("a", LEFT).with_splits(train=[3, 1])
    b = FeatureSet("b", RIGHT).joined_to(a, on="id")
    graph = side_by_side(a, b, "train")
    assert graph.predict("join", "train").tolist() == [[4, 40], [2, 20]] and list(b.features) == ["z"]
    assert graph.forward(next(graph.batches("rows")))["join"].sample_ids.tolist() == ["d", "b"]
    # A view of either one decides the rows of both.
    assert graph.predict("join", "train", data=b.with_splits(train=[0])).tolist() == [[1, 10]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: FeatureSet("b", RIGHT).joined_to(FeatureSet("a", LEFT)), "need `ids`"),
        (lambda: FeatureSet("a", LEFT).joined_to(FeatureSet("b", RIGHT), "id"), "lacks 1 .* such as 'e'"),
        (lambda: FeatureSet("d", FRAME, ids="note"), "4 rows have the id bad day"),
        (lambda: FeatureSet("d", FRAME, ids="town"), "row 6 is missing from the column 'town'"),
        (lambda: FeatureSet("d", {"x": FRAME}, ids="age"), "part of a feature"),
        (lambda: FeatureSet("d", FRAME[["age", "age"]]), "different names"),
        (lambda: FeatureSet("d", FRAME, FRAME["age"][::-1]), "indexes of 'age' in the features and"),
        (
            lambda: echo(FeatureSet("d", {"x": FRAME[NUMERIC]})).predict("m", {"x": FRAME[["age"]]}),
            "'member'",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        mistake()
