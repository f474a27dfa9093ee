"""A quick test that a call has the same signature as an earlier one.

Flattening hundreds of arguments takes longer than a small model's kernels do. So a signature that keeps
coming back gets a Python function of its own, which unpacks just that structure:

    def match(x0):
        if type(x0) is not c0 or len(x0) != 2: return None
        x1, x2 = x0
        ...
        if [x1.placed, x2.placed] != c1: return None
        return [x1, x2], [x1.storage, x2.storage]

Users' keys and types reach it as the constants `c0`, `c1`, ..., never as text.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace.calls.array import DeviceArray
from vktrace.core.tensor import host_data, type_of

# From the arguments to their leaves and the data of each, or None if the signature is another.
Matcher = Callable[[Any], tuple[list[Any], list[Any]] | None]

_SCALARS = (bool, int, float, complex)


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"host_data": host_data}
        self.leaves: list[str] = []
        self.data: list[str] = []
        self.placed: dict[str, Any] = {}
        self._count = 0

    def constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def visit(self, name: str, x: Any) -> bool:
        """Write the tests for `x`. False if it holds anything that only the general path understands."""
        kind = type(x)
        if kind is DeviceArray:
            self.placed[f"{name}.placed"] = x.placed
            return self._leaf(name, f"{name}.storage")
        test = f"type({name}) is not {self.constant(kind)}"
        if kind is np.ndarray:
            test += f" or {name}.shape != {x.shape} or {name}.dtype != {self.constant(x.dtype)}"
        elif kind in (tuple, list, dict):
            test += f" or len({name}) != {len(x)}"
        self.lines.append(f"if {test}: return None")
        if kind is np.ndarray or kind in _SCALARS or isinstance(x, np.generic):
            is_ready = kind is np.ndarray and x.dtype == type_of(x).dtype
            return self._leaf(name, name if is_ready else f"host_data({name}, {self.constant(type_of(x))})")
        if kind is dict and all(type(key) is str for key in x):
            return self._children(
                [x[key] for key in sorted(x)],
                ", ".join(f"{name}[{self.constant(key)}]" for key in sorted(x)) + ",",
            )
        return self._children(x, name) if kind in (tuple, list) else x is None

    def _leaf(self, name: str, data: str) -> bool:
        self.leaves.append(name)
        self.data.append(data)
        return True

    def _children(self, children: Any, source: str) -> bool:
        names = [f"x{self._count + 1 + number}" for number in range(len(children))]
        self._count += len(names)
        if names:
            self.lines.append(f"{', '.join(names)}, = {source}")
        return all(map(self.visit, names, children))


def matcher_for(arguments: Any) -> Matcher | None:
    """None unless the arguments are arrays and numbers in plain tuples, lists and dicts."""
    writer = _Writer()
    if not writer.visit("x0", arguments):
        return None
    lines = [
        *writer.lines,
        f"if [{', '.join(writer.placed)}] != {writer.constant(list(writer.placed.values()))}: return None",
        f"return [{', '.join(writer.leaves)}], [{', '.join(writer.data)}]",
    ]
    body = "".join(f"        {line}\n" for line in lines)
    exec(
        f"def match(x0):\n    try:\n{body}    except (AttributeError, KeyError):\n        return None",
        writer.constants,
    )
    matcher: Matcher = writer.constants["match"]
    return matcher
