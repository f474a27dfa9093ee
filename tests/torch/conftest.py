"""These tests need the `models` extra, and so are not even imported unless their marker is asked for."""

import importlib.util
import re

import pytest

import vktrace


def pytest_ignore_collect(collection_path, config):
    is_wanted = re.search(r"(?<!not )\b(download|large_models)\b|^$", config.option.markexpr)
    return None if is_wanted and importlib.util.find_spec("torch") else True


@pytest.fixture
def numpy_device():
    """Operators only bind primitives, whose kernels have their own tests. This device compiles nothing."""
    with vktrace.default_device(vktrace.devices("numpy")[0]):
        yield


@pytest.fixture
def exports(monkeypatch):
    """Grows by one with each call of `torch.export.export`."""
    module, calls = importlib.import_module("torch.export"), []
    export = module.export
    monkeypatch.setattr(module, "export", lambda *args, **kwargs: calls.append(1) or export(*args, **kwargs))
    return calls
