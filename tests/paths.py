"""Where a test's child process finds its packages: in this checkout, and wherever the test itself does."""

import os
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHON_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def is_plugin_built():
    return any((ROOT / f"vktrace/jax_plugin/_pjrt/native{suffix}").exists() for suffix in EXTENSION_SUFFIXES)
