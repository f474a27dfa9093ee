"""Reads the files under kernels/, and picks from the maths library what a shader uses."""

import functools
import re
from collections import defaultdict
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import NamedTuple

from vktrace.core.dtype_records import FLOAT64_FEATURE

_COMMENT = re.compile(r"//.*")
_IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")
# A blank line inside a function is followed by indentation, so it does not end the definition.
_BETWEEN_DEFINITIONS = re.compile(r"\n\n+(?=\S)")
_DEFINED_NAME = re.compile(r"#define (\w+)|(\w+)\s*[(\[={]")
_WIDE_TYPES = frozenset({"int64_t", "uint64_t"})
USES_FLOAT64 = re.compile(FLOAT64_FEATURE.sign)


class _Definition(NamedTuple):
    text: str
    mentions: frozenset[str]


@functools.cache
def kernel_folder() -> Traversable:
    # A checkout keeps the folder beside the package. It comes first, because `vktrace.kernels` may be
    # missing, or belong to another checkout that is installed.
    beside = Path(__file__).parents[3] / "kernels"
    return beside if (beside / "maths").is_dir() else resources.files("vktrace.kernels")


@functools.cache
def read_kernel_file(name: str) -> str:
    """The text of a file under kernels/, such as "common/prelude.glsl" or "runtime/probe.comp"."""
    return kernel_folder().joinpath(*name.split("/")).read_text(encoding="utf-8")


@functools.cache
def template_text(name: str) -> str:
    """The text of `name`.comp, in whichever folder of kernels/ it lies."""
    (folder,) = (each for each in kernel_folder().iterdir() if (each / f"{name}.comp").is_file())
    return read_kernel_file(f"{folder.name}/{name}.comp")


def _mentions(source: str) -> frozenset[str]:
    return frozenset(_IDENTIFIER.findall(_COMMENT.sub("", source)))


@functools.cache
def _overloads_by_name(folder: str, fuses: bool) -> dict[str, list[_Definition]]:
    files = sorted(
        f"{folder}/{file.name}"
        for file in (kernel_folder() / folder).iterdir()
        if file.name.endswith(".glsl")
    )
    # A later definition replaces the one with its signature, and leaves the other overloads.
    overloads: dict[str, dict[str, _Definition]] = defaultdict(dict)
    for file in files + ["common/fused_multiply_add.glsl"] * fuses:
        for text in _BETWEEN_DEFINITIONS.split(read_kernel_file(file).strip()):
            if defined := _DEFINED_NAME.search(code := _COMMENT.sub("", text)):
                signature = code.partition("{")[0].strip()
                overloads[defined[1] or defined[2]][signature] = _Definition(text, _mentions(text))
    return {name: list(found.values()) for name, found in overloads.items()}


@functools.lru_cache(maxsize=1024)
def _definitions_of(names: frozenset[str], has_wide_types: bool, folder: str, fuses: bool) -> str:
    library = _overloads_by_name(folder, fuses)
    visited: set[str] = set()
    texts: list[str] = []

    def include(name: str) -> None:
        if name in visited:
            return
        visited.add(name)
        overloads = [each for each in library[name] if has_wide_types or not each.mentions & _WIDE_TYPES]
        for overload in overloads:
            for used in sorted(overload.mentions & library.keys()):
                include(used)
        texts.extend(overload.text for overload in overloads)

    for name in sorted(names):
        include(name)
    return "".join(f"{text}\n\n" for text in texts)


def definitions_for(source: str, fuses: bool = False) -> str:
    """The library's definitions that `source` needs, each after those that it uses.

    Overloads for 64-bit integers need an extension, so they come only if `source` names such a type.
    `fuses` says that the device's `fma` rounds only once.
    """
    return _picked(_mentions(source), "maths", fuses)


def float64_definitions_for(source: str) -> str:
    """The same from the library for float64, which uses nothing of the other."""
    return _picked(_mentions(source), "float64", False) if USES_FLOAT64.search(source) else ""


def _picked(mentions: frozenset[str], folder: str, fuses: bool) -> str:
    names = frozenset(mentions & _overloads_by_name(folder, fuses).keys())
    return _definitions_of(names, bool(mentions & _WIDE_TYPES), folder, fuses)
