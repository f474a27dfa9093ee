"""Keeps track of the templates, and of the statements in the compiler's passes, that no graph has reached."""

import ast
import contextlib
import importlib
import sys
from pathlib import Path

from tests.paths import ROOT

# These describe, place or check a program, and rewrite nothing. Every other file counts as a pass.
_NOT_PASSES = {
    "allocations",
    "code",
    "device_model",
    "dispatches",
    "hazards",
    "index",
    "memory",
    "pipeline",
    "primitives",
    "program",
    "ranks",
    "remarks",
    "target",
    "user",
}
_ALL_PASSES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for folder in ("compiler", "transforms/attention_pattern")
    for path in sorted((ROOT / "vktrace" / folder).rglob("*.py"))
    if path.stem not in _NOT_PASSES
    and path != ROOT / "vktrace/compiler/template.py"
    and not {"codegen", "families"} & set(path.parts)
]


def _passes_in(*places):
    prefixes = tuple(f"vktrace.compiler.{place}." for place in places)
    return [name for name in _ALL_PASSES if f"{name}.".startswith(prefixes)]


# Random graphs are exact in integers, which these are not. Each list has a test of its own.
COMPLEX_PASSES = _passes_in("passes.complex")
LINALG_PASSES = _passes_in("passes.linalg", "passes.algorithms", "templates.in_registers", "templates.panels")
FOURIER_PASSES, FOURIER_TEMPLATES = _passes_in("passes.fourier", "templates.fourier"), ["fft"]
PASSES = [name for name in _ALL_PASSES if name not in {*COMPLEX_PASSES, *LINALG_PASSES, *FOURIER_PASSES}]
# These print, tune, or run as their module is imported.
_NOT_COMPILING = {"__str__", "_for_each_matrix", "legal_form", "rivals", "tiled_template"}
TEMPLATES = [
    path.stem
    for path in (ROOT / "kernels").glob("*/*.comp")
    if path.parent.name not in ("runtime", "linalg") and path.stem not in FOURIER_TEMPLATES
]


def _statements(source):
    """Each line of a statement in a function, with the line that the statement starts on."""
    starts = {}
    for function in ast.walk(ast.parse(source)):
        body = (
            function.body
            if isinstance(function, ast.FunctionDef) and function.name not in _NOT_COMPILING
            else []
        )
        for node in (node for statement in body for node in ast.walk(statement)):
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            is_declaration = isinstance(node, ast.Nonlocal | ast.Global)
            if isinstance(node, ast.stmt) and not is_docstring and not is_declaration:
                starts |= dict.fromkeys(range(node.lineno, node.end_lineno + 1), node.lineno)
    return starts


class Unreached:
    def __init__(self, modules, templates=()):
        files = [importlib.import_module(name).__file__ for name in modules]
        self._starts = {file: _statements(Path(file).read_text(encoding="utf-8")) for file in files}
        self.statements = {
            (file, start) for file, starts in self._starts.items() for start in starts.values()
        }
        self.templates = set(templates)
        self._within = {}

    def __len__(self):
        return len(self.statements) + len(self.templates)

    def __str__(self):
        return "\n".join(
            [*sorted(self.templates), *(f"{file}:{line}" for file, line in sorted(self.statements))]
        )

    def _statement(self, file, line):
        return file, self._starts[file].get(line)

    def _on_line(self, frame, event, _):
        self.statements.discard(self._statement(frame.f_code.co_filename, frame.f_lineno))
        return self._on_line

    def _on_call(self, frame, event, _):
        """Following lines is slow, so it ends for a function once all of them have been reached."""
        code = frame.f_code
        if code.co_filename not in self._starts:
            return None
        if code not in self._within:
            self._within[code] = {self._statement(code.co_filename, line) for *_, line in code.co_lines()}
        return None if self.statements.isdisjoint(self._within[code]) else self._on_line

    @contextlib.contextmanager
    def watching(self):
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)
