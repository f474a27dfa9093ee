"""ConcatNode's axis, padding and strategies."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import vktrace
from vktrace import nn
from vktrace.stages import ConcatNode, FeatureSet, ModelGraph, ModelNode

SHORT, LONG = np.arange(12.0).reshape(2, 3, 2), -np.arange(10.0).reshape(2, 5, 1)
SETS = [
    FeatureSet(label, {"x": np.ones((2, 1))}, {"y": [n, 10 * n]}, {"who": [label, label]})
    for label, n in [("p", 1), ("q", 2), ("r", 6)]
]


def joined(sets, **options):
    graph = ModelGraph([*sets, ConcatNode("join", sets, **options)])
    return graph.forward({each.label: each.batch() for each in sets})["join"]


def pair(first, second):
    return [FeatureSet("first", {"x": first}), FeatureSet("second", {"x": second})]


@pytest.mark.parametrize(("axis", "numpy_axis"), [(0, 1), (1, 2), (-2, 1)])
def test_the_axis_does_not_count_the_batch(axis, numpy_axis):
    assert_array_equal(
        joined(pair(SHORT, -SHORT), axis=axis).value, np.concatenate([SHORT, -SHORT], numpy_axis)
    )


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_other_axes_are_padded_at_their_ends(mode):
    ours, theirs = ({"pad_value": 7.5}, {"constant_values": 7.5}) if mode == "constant" else ({}, {})
    expected = np.concatenate([np.pad(SHORT, [(0, 0), (0, 2), (0, 0)], mode, **theirs), LONG], 2)
    assert_array_equal(joined(pair(SHORT.astype(int), LONG), pad=mode, **ours).value, expected)


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("first", [1, 10]),
        ("last", [6, 60]),
        ("mean", [3, 30]),
        ("concatenate", [[1, 2, 6], [10, 20, 60]]),
        ("q", [2, 20]),
        (SETS[1], [2, 20]),
    ],
)
def test_targets_and_tags_each_have_a_strategy(strategy, expected):
    output = joined(SETS, targets=strategy, tags="concatenate")
    assert output.targets["y"].tolist() == expected and output.tags["who"][0].tolist() == ["p", "q", "r"]


def test_a_named_input_is_followed_through_surgery():
    inner = ConcatNode("inner", ["p", "q"])
    graph = ModelGraph([*SETS, inner, ConcatNode("join", [inner, "r"], targets="r")]).build()
    graph.rename("r", "s")
    graph.remove_node(inner)
    graph.insert_node_between(ModelNode("m", nn.relu), "s", "join")
    batches = {graph[each].label: each.batch() for each in SETS}
    assert graph.forward(batches)["join"].targets["y"].tolist() == [6, 60]


@pytest.mark.parametrize(
    ("sets", "options", "message"),
    [
        (pair(SHORT, LONG), {}, r"\(3, 2\) and \(5, 1\) differ outside axis 1"),
        (pair(SHORT, SHORT), {"axis": 2}, "no axis 2"),
        (pair(SHORT, SHORT[:, 0]), {"pad": "edge"}, "number of axes"),
        (SETS, {"pad": "mirror"}, "pad must be"),
        (SETS, {"pad_value": 1}, "pad_value needs"),
        (SETS, {"tags": "mean"}, "needs numbers"),
        (SETS, {"targets": "median"}, "neither one of its inputs"),
        ([SETS[0], FeatureSet("bare", {"x": np.ones((2, 1))})], {"targets": "mean"}, "in every input"),
    ],
)
def test_mistakes_are_named(sets, options, message):
    with pytest.raises(vktrace.VktraceError, match=message):
        joined(sets, **options)


def test_a_pad_value_never_wraps_around():
    sets = pair(np.ones((1, 1, 1), np.uint8), np.ones((1, 2, 1), np.uint8))
    with pytest.raises(vktrace.errors.DTypeError, match="pad_value -1 does not fit in uint8"):
        joined(sets, pad="constant", pad_value=-1)
    assert joined(sets, pad="constant", pad_value=-1.0).value.tolist() == [[[1, 1], [-1, 1]]]
