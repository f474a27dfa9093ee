"""The manual's walk through one call names files that exist."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_each_file_of_the_walk_lies_where_the_page_says():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    walk = page[page.index("### The first call compiles") : page.index("## Glossary")]
    folder, files = ROOT / "vktrace", []
    for name in re.findall(r"`([\w/]+(?:\.py|\.[ch]|/))`", walk):
        # A bare name lies beside the path before it.
        files.append((ROOT / "vktrace" if "/" in name.rstrip("/") else folder) / name)
        folder = files[-1].parent
    assert len(files) > 30
    assert [file for file in files if not file.exists()] == []
