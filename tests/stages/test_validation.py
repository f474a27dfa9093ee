"""Splits that respect classes, groups and time, resets, and cross-validation."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import SGDRegressor
from sklearn.model_selection import LeaveOneGroupOut
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import vktrace
from tests.stages.graphs import chain, changed, fusion, snapshot, table
from vktrace import optim
from vktrace.stages import AppliedLoss, FeatureSet, ModelGraph, ModelNode, Sampler, cross_validate

DATA = table()
ROWS = np.arange(120)
TAGS = {
    "kind": np.where(ROWS < 30, "rare", "common"),
    "patient": ROWS // 3,
    "day": np.datetime64("2020-01-01") + np.random.default_rng(0).permutation(ROWS) // 7,
}
STUDY = FeatureSet("study", {"x": ROWS}, tags=TAGS)


@pytest.mark.parametrize(
    "options", [{"stratify": "kind"}, {"groups": "patient"}, {"stratify": "kind", "groups": TAGS["patient"]}]
)
def test_splits_and_folds_keep_the_shares_of_classes_and_groups_whole(options):
    split = STUDY.split(train=0.6, dev=0.2, test=0.2, **options)
    assert [len(rows) for rows in split.splits.values()] == [72, 24, 24] and not split.overlaps()
    folds = split.folds(3, of="train", **options)
    assert sorted(np.concatenate([fold.indices("validation") for fold in folds])) == list(
        split.indices("train")
    )
    for fold in folds:
        parts = [fold.batch(name).tags for name in fold.splits]
        if "stratify" in options:
            assert {np.mean(part["kind"] == "rare") for part in parts} == {0.25}
        if "groups" in options:
            assert not any(set(a["patient"]) & set(b["patient"]) for a, b in itertools.combinations(parts, 2))
    other = STUDY.split(train=0.6, dev=0.2, test=0.2, seed=1, **options)
    assert other.indices("test").tolist() != split.indices("test").tolist()


def test_in_time_no_row_is_as_early_as_one_that_is_trained_on():
    split = STUDY.split(train=0.8, test=0.2, order_by="day")
    assert [len(rows) for rows in split.splits.values()] == [91, 29]
    for fold in split.folds(3, of="train", order_by="day"):
        train, validation, test = (fold.batch(name).tags["day"] for name in ("train", "validation", "test"))
        assert train.max() < validation.min() <= validation.max() < test.min()


def test_any_splitter_makes_folds():
    folds = STUDY.folds(LeaveOneGroupOut(), groups="kind")
    assert [set(fold.batch("validation").tags["kind"]) for fold in folds] == [{"common"}, {"rare"}]


def test_a_reset_keeps_frozen_weights_and_warns_of_what_stays_trained():
    graph = fusion(DATA)
    graph.set_weights("right", {"weight": np.eye(3), "bias": np.zeros(3)})
    graph.freeze("right")
    before = snapshot(graph)
    graph.fit("batches", progress=False)
    assert not changed(before, graph.build(reset=True))
    graph.fit("batches", progress=False)
    graph.freeze("left")
    with pytest.warns(UserWarning, match=r"leaves \['left'\] trained"):
        assert changed(before, graph.build(reset=True)) == {"left"}


def test_each_fold_is_what_a_new_graph_would_give(capsys):
    def freeze(graph, record):
        graph.freeze("first")

    graph, folds = chain(DATA), DATA.folds(2)
    before = snapshot(graph)
    result = cross_validate(graph, "batches", folds, 2, callbacks=[freeze])
    assert not changed(before, graph) and not (graph.steps or graph.history or graph["first"].frozen)
    training, held_out = (
        Sampler("s", DATA, 8, split=x, shuffle=x == "train") for x in ("train", "validation")
    )
    expected = chain(folds[1]).fit(training, 2, validation=held_out, callbacks=[freeze], progress=False)
    assert result.histories[1] == expected and result.scores["val_error"][1] == expected[-1]["val_error"]
    assert "Fold 2/2" in capsys.readouterr().err and len(result.to_frame()) == 4
    header, *_, mean, _ = (line.split() for line in str(result).splitlines())
    assert_allclose(float(mean[header.index("val_error")]), result.scores["val_error"].mean(), rtol=1e-3)


def test_estimators_forget_each_fold_but_outlast_a_reset_with_a_warning():
    data = FeatureSet("data", {"a": DATA.features["a"]}, {"y": DATA.targets["y"][:, 0]})
    scaler, line = StandardScaler(), SGDRegressor(random_state=0)
    nodes = [ModelNode("scale", make_pipeline(scaler), data), ModelNode("line", line, "scale")]
    graph = ModelGraph(
        [data, *nodes, AppliedLoss("error", optim.squared_error, "line"), Sampler("s", data, 8)]
    )
    first, second = cross_validate(graph, "s", data.folds(2)[:1] * 2, 2, progress=False).histories
    assert first == second and first[0]["val_error"] != first[1]["val_error"]
    assert not hasattr(scaler, "mean_") and not hasattr(line, "coef_")
    graph.fit("s", progress=False)
    with pytest.warns(UserWarning, match=r"leaves \['scale', 'line'\] trained"):
        graph.build(reset=True)
    with pytest.warns(UserWarning, match=r"already trained \['scale', 'line'\]"):
        cross_validate(graph, "s", data.folds(2), progress=False)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: STUDY.folds(2, stratify="knid"), "did you mean 'kind'"),
        (lambda: STUDY.folds(3, groups="kind"), "GroupKFold cannot divide"),
        (lambda: STUDY.folds(2, groups=[1, 2]), "one value for each of 120 rows"),
        (lambda: STUDY.folds(2, groups="patient", order_by="day"), "excludes"),
        (lambda: STUDY.split(a=0.5, b=0.5, order_by=np.zeros(120)), r"to leave any for \['a'\]"),
        (lambda: cross_validate(fusion(DATA), "batches", 5), "list of folds"),
        (lambda: cross_validate(fusion(DATA), "batches", [DATA]), "no split 'train'"),
        (
            lambda: cross_validate(fusion(DATA), "batches", [DATA.with_splits(train=[0, 1], validation=[1])]),
            "validated on 1 rows that it trains on",
        ),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        mistake()
