"""What became of each case, as a file with a line of JSON for each."""

import importlib.metadata
import json
from typing import NamedTuple


class Record(NamedTuple):
    name: str
    # "passed", "skipped", "failed" or "crashed", which includes hanging.
    outcome: str
    message: str = ""
    # The generated arguments, to check that both platforms ran the same case.
    arguments: str = ""
    seconds: float = 0.0
    # JAX skipped it for the platform's name, so it ran under this other one: "gpu" or "cpu".
    ran_as: str = ""


def edition(cases, x64):
    """Names stand for other cases under another release, or with other settings."""
    return f"jax {importlib.metadata.version('jax')}, {cases} cases{', 64 bits' * x64}"


def append(path, record, edition):
    with path.open("a") as file:
        print(json.dumps({**record._asdict(), "edition": edition}), file=file)


def read(path, edition):
    entries = map(json.loads, path.read_text().splitlines() if path.exists() else [])
    return {entry["name"]: Record(**entry) for entry in entries if entry.pop("edition") == edition}
