"""The guides' code runs as it is printed."""

import re
from pathlib import Path

import pytest

import vktrace

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("page", "holds"),
    [
        ("layers.md", lambda names: names["slope"].tolist() == [[2, 2, 2]]),
        ("model-graphs.md", lambda names: names["resumed"].steps == names["graph"].steps + 4),
        ("distributed.md", lambda names: names["mean"]["w"].tolist() == [0, 0, 0]),
    ],
)
def test_the_code_in_a_guide_runs(page, holds, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    # The other tests compile these features; here, only the text is in question.
    with vktrace.default_device(vktrace.devices()[-1]):
        for block in re.findall(r"(?s)```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8")):
            exec(block, names)
        assert holds(names)
