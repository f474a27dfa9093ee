"""Where a test's child process finds its packages: in this checkout, and wherever the test itself does."""

import os
from pathlib import Path

PYTHON_PATH = os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]))
