"""Run an ONNX model or an exported function on arrays from files."""

import argparse
import zipfile

import numpy as np

import vktrace
from vktrace.cli import exported, inputs
from vktrace.core.files import replacing
from vktrace.io._exported import is_exported


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    parser.add_argument(
        "--output", metavar="FILE", help="an .npz file for the outputs, instead of printing them"
    )
    parser.add_argument("--allow-kernels", action="store_true", help="trust the GLSL in an exported function")


def _save(path: str, arrays: dict[str, np.ndarray]) -> None:
    # `np.savez` takes names as keywords, so it could not save an output called "file".
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array if inputs.is_storable(array.dtype) else array.astype(np.float32))


def _run_onnx(options: argparse.Namespace) -> dict[str, np.ndarray]:
    model = inputs.load_model(options)
    given = inputs.read_inputs(model, options.input)
    outputs = vktrace.onnx.backend.BackendRep(model).run(given, key=vktrace.random.key(options.seed))
    arrays: dict[str, np.ndarray] = {}
    for port, output in zip(model.outputs, outputs, strict=True):
        if isinstance(output, list):
            arrays.update((f"{port.name}.{number}", item) for number, item in enumerate(output))
        elif output is not None:
            arrays[port.name] = output
    return arrays


def run(options: argparse.Namespace) -> int:
    arrays = (exported.evaluate if is_exported(options.model) else _run_onnx)(options)
    if options.output is not None:
        _save(options.output, arrays)
    for name, array in arrays.items():
        print(exported.Port(name, array.dtype, array.shape))
        if options.output is None:
            print(array)
    return 0
