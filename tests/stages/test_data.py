"""Feature sets, their splits and folds, and samplers."""

import numpy as np
import pytest

import vktrace
from tests.stages.graphs import table
from vktrace.stages import Batch, FeatureSet, ModelGraph, Sampler


def test_splits_are_seeded_disjoint_views():
    data = table(20)
    view = data.split(train=0.7, test=0.3, seed=1)
    assert view.id == data.id and view.features["a"] is data.features["a"] and not data.splits
    assert [len(rows) for rows in view.splits.values()] == [14, 6] and not view.overlaps()
    assert view.indices("test").tolist() == data.split(train=0.7, test=0.3, seed=1).indices("test").tolist()
    assert view.indices("test").tolist() != data.split(train=0.7, test=0.3, seed=2).indices("test").tolist()


def test_splits_by_slice_mask_and_number_report_their_overlap():
    view = table(6).with_splits(a=slice(4), b=np.arange(6) >= 2, c=[5])
    assert view.overlaps() == {("a", "b"): 2, ("b", "c"): 1}
    assert view.batch("c").tags["name"].tolist() == ["row 5"]


def test_folds_validate_each_row_once_and_leave_the_test_split_alone():
    folds = table(13).with_splits(train=slice(10), test=slice(10, 13)).folds(3, of="train")
    assert sorted(np.concatenate([fold.indices("validation") for fold in folds])) == list(range(10))
    for fold in folds:
        assert not fold.overlaps() and sum(map(len, fold.splits.values())) == 13


def test_a_sampler_depends_only_on_its_seed_and_the_epoch():
    data = table(12).with_splits(train=slice(10))

    def ids(epoch=0, **options):
        sampler = Sampler("s", data, 4, split="train", **options)
        return [batch.sample_ids.tolist() for batch in ModelGraph([data]).batches(sampler, epoch)]

    assert ids() == ids() and ids() != ids(1) and ids() != ids(seed=1)
    assert sorted(np.concatenate(ids())) == list(range(10))
    assert ids(shuffle=False) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    assert ids(drop_last=True) == ids()[:2]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: FeatureSet("d", {"x": np.ones(3)}, {"y": np.ones(4)}), r"x \(3,\), y \(4,\)"),
        (lambda: FeatureSet("d", np.ones(3)), "must map names to arrays"),
        (lambda: Batch({"x": np.ones(3)}, sample_ids=[0]), "common number of rows"),
        (lambda: table().split(a=0.5, b=0.4), "add up to 1"),
        (lambda: table().with_splits(a=[16]), "row numbers below 16"),
        (lambda: table().batch([-1]), "row numbers"),
        (lambda: table().split(train=1).batch("trian"), "did you mean 'train'"),
        (lambda: table().split(train=0.5, test=0.5).folds(2), "name the one to fold"),
        (lambda: table(2).folds(3), "cannot make 3 folds"),
        (lambda: Sampler("s", "data", 0), "batch_size"),
        (lambda: Sampler("s", table().select("a"), 1), "whole rows"),
        (lambda: Sampler("s", "data", 32, drop_last=True).draw(table()), "cannot make a batch of 32"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        mistake()


def test_an_empty_split_is_reported_as_such():
    data = table().with_splits(test=[])
    with pytest.raises(vktrace.errors.GraphError, match="cannot make a batch of 4 from 0 rows"):
        Sampler("batches", data, 4, split="test").draw(data)
    with pytest.raises(vktrace.errors.ArgumentError, match="0 rows cannot make 2 folds"):
        data.folds(2, of="test")
