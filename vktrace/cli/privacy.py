"""Takes out of a text whatever names the user or the machine."""

import contextlib
import getpass
import os
import platform
import re
import sys
from pathlib import Path
from typing import Any

_SEPARATOR = re.compile(r"[/\\]")
# An absolute path. One with spaces is matched only up to the first, so known folders are replaced before.
_PATH = re.compile(r"(?:<folder>|(?<![\w.)])(?:[A-Za-z]:)?)(?:[/\\]+[^\s/\\,;'\"()]+)+")
_FILE = re.compile(r".*\.(py|so|dll|dylib)\b.*")


def _folders() -> list[str]:
    folders = [os.path.expanduser("~"), sys.prefix, str(Path(__file__).parents[2])]
    with contextlib.suppress(OSError):
        folders.append(os.getcwd())
    folders += [value for name, value in os.environ.items() if name.startswith(("VK", "VULKAN", "XDG_"))]
    return [x.rstrip("/\\") for x in folders if _SEPARATOR.search(x.rstrip("/\\"))]


def _names() -> list[str]:
    names = [platform.node(), platform.node().partition(".")[0], Path(os.path.expanduser("~")).name]
    with contextlib.suppress(OSError, KeyError, ImportError):
        names.append(getpass.getuser())
    return [name for name in names if name]


def _without_folder(path: re.Match[str]) -> str:
    last = _SEPARATOR.split(path[0])[-1]
    return f"<folder>/{last}" if _FILE.fullmatch(last) else "<folder>"


def without_private(data: Any) -> Any:
    """JSON data, with no folder, user name or host name in its values. Libraries keep their file names."""
    folders, names = (sorted(texts, key=len, reverse=True) for texts in (_folders(), _names()))

    def visit(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: visit(value) for key, value in item.items()}
        if isinstance(item, list):
            return list(map(visit, item))
        if not isinstance(item, str):
            return item
        for folder in folders:
            item = item.replace(folder, "<folder>")
        item = _PATH.sub(_without_folder, item)
        for name in names:
            item = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", "<name>", item)
        return item

    return visit(data)
