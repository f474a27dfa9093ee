"""Where a test's child process finds its packages: in this checkout, and wherever the test itself does."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
PYTHON_PATH = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
