"""The model and its input files, as `run` and `profile` take them."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

import vktrace
from vktrace.core.errors import ArgumentError, DTypeError, FileFormatError, UnsupportedError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an .onnx file; `run` also takes a file from `vktrace.export`")
    parser.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="NAME=FILE",
        help="an .npy file for one input (a single input needs no name), or an .npz file of several",
    )
    parser.add_argument("--float16", action="store_true", help="cast the weights to float16")
    parser.add_argument("--seed", type=int, default=0, help="for whatever is random (default: 0)")


def load_model(options: argparse.Namespace) -> Any:
    model = vktrace.onnx.load(options.model)
    if any(port.is_sequence for port in model.inputs):
        raise UnsupportedError(
            "The model takes a sequence, which a file cannot hold.", "call it from Python."
        )
    return model.astype(np.float16) if options.float16 else model


def expectation(model: Any) -> str:
    return "The model expects:" + "".join(f"\n  {port}" for port in model.inputs)


def _read_arrays(path: str) -> np.ndarray | dict[str, np.ndarray]:
    try:
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        with loaded:
            return {name: np.asarray(array) for name, array in loaded.items()}
    except (ValueError, EOFError, zipfile.BadZipFile):
        raise FileFormatError(f"{path} is not a whole .npy or .npz file of numbers.") from None


def is_storable(dtype: np.dtype) -> bool:
    """NumPy's files have no name for bfloat16, the 8-bit floats or int4."""
    return dtype.isbuiltin != 2


def read_inputs(model: Any, specifications: list[str]) -> dict[str, np.ndarray]:
    """The arrays that `--input` names. Each must have the dtype that the model declares."""
    ports = {port.name: port for port in model.inputs}
    inputs: dict[str, np.ndarray] = {}
    for text in specifications:
        name, separator, path = text.partition("=")
        # A path may hold "=" too, as in runs/lr=0.1/x.npy.
        if name not in ports and Path(text).is_file():
            separator = ""
        found = _read_arrays(path if separator else text)
        if isinstance(found, dict):
            if separator:
                raise ArgumentError(f"{path} names its arrays itself.", f"write `--input {path}`.")
        elif separator or len(ports) == 1:
            found = {name if separator else next(iter(ports)): found}
        else:
            raise ArgumentError(
                f"Say which input {text} is, as in `--input NAME={text}`. {expectation(model)}"
            )
        if twice := sorted(found.keys() & inputs.keys()):
            raise ArgumentError(f"The input {twice[0]!r} was given twice.")
        inputs.update(found)
    for name in inputs.keys() & ports.keys():
        array, wanted = inputs[name], ports[name].dtype
        if wanted is not None and not is_storable(wanted) and array.dtype == np.float32:
            inputs[name] = array.astype(wanted)
        elif wanted is not None and array.dtype.newbyteorder("=") != wanted:
            raise DTypeError(f"The input {name!r} has the dtype {array.dtype}. {expectation(model)}")
    return inputs
