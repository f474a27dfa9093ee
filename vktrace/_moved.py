"""The former names of modules. A pickle names the module of each class and function that it holds."""

import importlib
import sys

_MOVED = {
    "arguments": "calls.arguments",
    "array": "calls.array",
    "builder": "_builder",
    "compatibility": "_compatibility",
    "io.checkpoints": "io._checkpoints",
    "io.exported": "io._exported",
    "io.idx": "io._idx",
    "io.mnist_weights": "io._mnist_weights",
    "jit": "calls.jit",
    "modes": "calls.modes",
    "profiling": "calls.profiling",
    "recompiles": "calls.recompiles",
    "specializations": "calls.specializations",
}


def register_former_names() -> None:
    """A file would not do for `vktrace.jit`, since importing it would replace the function of that name."""
    for old, new in _MOVED.items():
        sys.modules[f"vktrace.{old}"] = importlib.import_module(f"vktrace.{new}")
