"""Every public name has a docstring, their examples run, and the API reference is made from today's."""

import dataclasses
import doctest
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

import vktrace
from docs import make_api

ROOT = Path(__file__).parents[1]
WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in sorted((ROOT / "vktrace").rglob("*.py"))
    if ">>>" in file.read_text(encoding="utf-8")
]


@pytest.fixture(scope="module")
def pages():
    return make_api.pages()


def test_every_public_name_has_a_docstring(pages):
    assert [
        line for text in pages.values() for line in text.splitlines() if make_api.UNDOCUMENTED in line
    ] == []


def test_a_docstring_that_python_made_up_does_not_count(monkeypatch):
    made = dataclasses.make_dataclass("Bare", ["field"])
    made.__module__ = "vktrace.layers"
    monkeypatch.setattr(vktrace.layers, "Dense", made)
    assert make_api.UNDOCUMENTED in make_api.pages()["api.md"]


def test_the_reference_is_current(pages):
    stale = [
        name for name, text in pages.items() if (ROOT / "docs" / name).read_text(encoding="utf-8") != text
    ]
    assert not stale, "run `python docs/make_api.py`"


class Checker(doctest.OutputChecker):
    """An example that shows no output only has to run."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name)
    # What a reader would have imported: the usual short names, and the public names of the example's package.
    package = sys.modules[".".join(name.split(".")[:2])]
    names = {
        each: getattr(package, each)
        for each in getattr(package, "__all__", ())
        if package is not vktrace.numpy
    }
    names |= {
        each: getattr(vktrace, each) for each in ("distributed", "lax", "layers", "nn", "optim", "random")
    }
    names |= {"np": np, "jnp": vktrace.numpy, "vktrace": vktrace}
    runner = doctest.DocTestRunner(Checker())
    for example in doctest.DocTestFinder().find(module, globs=names):
        runner.run(example)
    assert not runner.failures
    assert runner.tries or "+SKIP" in Path(module.__file__).read_text()
