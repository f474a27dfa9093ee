"""Time each kernel of an ONNX model. Inputs that are not given are made up."""

import argparse
import sys
from typing import Any

import numpy as np

import vktrace
from vktrace.cli import inputs
from vktrace.core.errors import ArgumentError


def _dimension(text: str) -> tuple[str, int]:
    name, _, length = text.rpartition("=")
    if not name or not length.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=LENGTH")
    return name, int(length)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_arguments(parser)
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        type=_dimension,
        metavar="NAME=LENGTH",
        help="the length of a dynamic axis in the inputs that are made up (default: 1)",
    )
    parser.add_argument("--trace", metavar="FILE", help="also save a Chrome trace")


def _made_up(model: Any, given: dict[str, np.ndarray], options: argparse.Namespace) -> dict[str, np.ndarray]:
    lengths = dict(options.dim)
    if unknown := sorted(lengths.keys() - {axis for port in model.inputs for axis in port.shape or ()}):
        raise ArgumentError(f"There is no dynamic axis named {unknown[0]!r}. {inputs.expectation(model)}")
    for port in model.inputs:
        if port.name in given:
            lengths |= dict(zip(port.shape or (), given[port.name].shape, strict=False))
    generator, made = np.random.default_rng(options.seed), {}
    for port in model.inputs:
        if port.name in given or port.is_optional:
            continue
        if port.shape is None or port.dtype is None or port.name in model.static_inputs:
            raise ArgumentError(f"The input {port.name!r} cannot be made up.", "give it with `--input`.")
        shape = tuple(axis if isinstance(axis, int) else lengths.get(axis, 1) for axis in port.shape)
        # One is a valid token, length and mask alike.
        data = np.ones(shape) if port.dtype.kind in "biu" else generator.standard_normal(shape)
        made[port.name] = data.astype(port.dtype)
        print(f"Made up {vktrace.onnx.Port(port.name, port.dtype, shape)}", file=sys.stderr)
    return made


def run(options: argparse.Namespace) -> int:
    model = inputs.load_model(options)
    given = inputs.read_inputs(model, options.input)
    given |= _made_up(model, given, options)
    function, arguments = model.specialize(given, key=vktrace.random.key(options.seed))
    report = vktrace.profile(function, *arguments)
    print(report)
    if options.trace is not None:
        report.save_chrome_trace(options.trace)
    return 0
