"""The Mermaid text of a model graph."""

import colorsys
import re

import pytest

from tests.stages.graphs import fusion, fusion_nodes, table
from vktrace import nn
from vktrace.stages import FeatureSet, ModelGraph, ModelNode


@pytest.fixture
def graph():
    made = ModelGraph(fusion_nodes(table().with_splits(train=slice(12), test=slice(10, 16))))
    made.freeze("left")
    return made


def readable(diagram):
    return re.sub(r"#(\d+);", lambda match: chr(int(match[1])), diagram)


def colour(diagram, label):
    style = re.search(rf'\("{label}<br/>.*:::(\w+)', diagram)[1]
    channels = bytes.fromhex(re.search(rf"classDef {style} fill:#(\w+)", diagram)[1])
    hue, lightness, saturation = colorsys.rgb_to_hls(*(channel / 255 for channel in channels))
    names = {15: "red", 45: "orange", 190: "other", 250: "blue", 310: "purple", 361: "red"}
    name = next(name for end, name in names.items() if hue * 360 < end)
    return "grey" if not saturation else "light blue" if name == "blue" and lightness > 0.8 else name


def test_each_kind_of_node_has_its_colour(graph):
    found = [
        colour(graph.visualize(), label) for label in ("data", "head", "left", "join", "error", "batches")
    ]
    assert found == ["purple", "blue", "light blue", "grey", "red", "orange"]


def test_edges_carry_shapes(graph):
    text = readable(graph.visualize())
    join, head = (re.search(rf'(\w+)\("{label}<', text)[1] for label in ("join", "head"))
    assert f'{join} -->|"f32[batch,6]"| {head}' in text


@pytest.mark.parametrize(
    ("option", "text"),
    [("columns", "features: a, b"), ("shapes", "y [2]"), ("splits", "test: 6"), ("overlaps", "test share 2")],
)
def test_details_of_a_feature_set_are_optional(graph, option, text):
    assert text in readable(graph.visualize(**{option: True})) and text not in readable(graph.visualize())


def test_edges_are_static_or_move_at_three_speeds(graph):
    seconds = [
        int(re.search(r"dash (\d+)s", graph.visualize(edges=e))[1]) for e in ("slow", "medium", "fast")
    ]
    assert seconds[0] > seconds[1] > seconds[2] and "animation" not in graph.visualize()
    with pytest.raises(ValueError, match="edges must be"):
        graph.visualize(edges="quick")


def test_any_label_stays_text():
    label = '"]) --> x\n```<b>bold</b> %%{init}%% `a` #35; |'
    data = FeatureSet(label, {label: [1.0]}).with_splits(**{label: [0]})
    diagram = ModelGraph([data, ModelNode("end", nn.relu, data)]).visualize(columns=True, splits=True)
    assert readable(diagram).count(label) == 3
    assert diagram.count("-->") == 1 and not set("`%{") & set(diagram) and "<b>" not in diagram
    assert diagram._repr_markdown_() == f"```mermaid\n{diagram}\n```"


@pytest.mark.parametrize("label", ["$$x$$", "fa:fa-user", "\\n", "ﬂ°lt¶ß"])
def test_what_mermaid_reads_after_decoding_is_broken_up_invisibly(label):
    text = readable(ModelGraph([FeatureSet(label, {"x": [1.0]})]).visualize())
    assert label not in text and label in text.replace("\u2060", "")


def test_a_label_cannot_set_the_direction():
    diagram = ModelGraph([FeatureSet("direction LR", {"x": [1.0]})]).visualize()
    assert "direction LR" not in diagram and "direction LR" in readable(diagram)


def test_a_graph_that_is_loaded_without_its_data_shows_the_saved_figures(tmp_path):
    graph = fusion(table().with_splits(train=slice(10), test=slice(7, 16)))
    graph.save(tmp_path)
    drawn = ModelGraph.load(tmp_path).visualize(splits=True, overlaps=True)
    assert drawn == graph.visualize(splits=True, overlaps=True) and "16" in drawn and "share 3" in drawn
