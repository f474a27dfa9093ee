"""Whole programs give the same results, and print the same, with JAX's imports and with ours."""

import re
import sys
import types
from pathlib import Path

import jax
import numpy as np
import pytest

import vktrace

pytestmark = pytest.mark.slow

HERE = Path(__file__).parent
EXAMPLES = ["graph_network", "hmc", "maml", "nbody", "transformer"]
PROGRAMS = [path for path in sorted(HERE.glob("*.py")) if not path.name.startswith("test_")]
PROGRAMS += [HERE.parents[1] / "examples" / f"{name}.py" for name in EXAMPLES]


def with_imports_from(package, source):
    source = re.sub(r"^import (jax|vktrace as jax)$", f"import {package} as jax", source, flags=re.M)
    return re.sub(r"^(import|from) (jax|vktrace)\b", rf"\1 {package}", source, flags=re.M)


def run(path, package, monkeypatch, capsys):
    """The leaves of what the program's `main` returns, by their place in it, and what it prints."""
    module = types.ModuleType(f"{path.stem}_on_{package.__name__}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(with_imports_from(package.__name__, path.read_text()), path, "exec"), vars(module))
    assert module.jax is package
    leaves, _ = package.tree.flatten_with_path(module.main())
    return {package.tree_util.keystr(place): leaf for place, leaf in leaves}, capsys.readouterr().out


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.stem)
def test_a_program_needs_only_its_imports_changed(path, monkeypatch, capsys):
    expected, expected_text = run(path, jax, monkeypatch, capsys)
    actual, text = run(path, vktrace, monkeypatch, capsys)

    assert expected
    assert list(actual) == list(expected)
    for place, leaf in actual.items():
        assert isinstance(leaf, vktrace.Array) == isinstance(expected[place], jax.Array), place
        ours, theirs = np.asarray(leaf), np.asarray(expected[place])
        if theirs.dtype.kind == "f":
            assert not np.isnan(theirs).any(), place
            # A sum's rounding error follows its largest terms, so small entries get a share of that.
            scale = np.abs(theirs[np.isfinite(theirs)]).max()
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5 * scale, err_msg=place, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=place, strict=True)
    assert text == expected_text
