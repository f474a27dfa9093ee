"""What the tests of the examples share."""

import importlib
import sys

import pytest


@pytest.fixture
def transformers(monkeypatch):
    # It would take this checkout's `kernels` folder for an optional package of that name.
    monkeypatch.setitem(sys.modules, "kernels", None)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    return importlib.import_module("transformers")


@pytest.fixture
def torch():
    return importlib.import_module("torch")
