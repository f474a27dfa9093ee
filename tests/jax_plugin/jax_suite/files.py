"""Which of JAX's test files run. Its subfolders hold Pallas, Mosaic and several processes, and never do."""

import re

# All but the last start servers or clusters. That one asks for JAX's own platforms by name, so it would
# pass without touching the plugin.
_NEVER = re.compile(r"distributed|multiprocess|profiler$|colocated_python|export_harnesses_multi_platform")
_NUMERICAL = re.compile(
    r"lax|scipy|linalg$|random|sparse|polynomial|cholesky_update|eigh|svd|qdwh|lobpcg|fft|nn$|ann|image|ode$|jet"
    r"|batching|custom_root|custom_linear_solve|optimizers|stax|dtypes"
)


def named(tests, names):
    """The files in the folder `tests` that `names` stand for, without `_test.py`."""
    present = sorted(path.name.removesuffix("_test.py") for path in tests.glob("*_test.py"))
    sets = {
        "all": [name for name in present if not _NEVER.match(name)],
        "numerical": [name for name in present if _NUMERICAL.match(name)],
    }
    files = list(dict.fromkeys(file for name in names for file in sets.get(name, [name])))
    if missing := [f"{file}_test.py" for file in files if file not in present] or not files:
        raise SystemExit(f"{tests} has no {missing[0] if files else 'tests'}.")
    return files
