"""Show an ONNX model's inputs, outputs and operators, or draw its graph."""

import argparse

import vktrace


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="an .onnx file")
    parser.add_argument("--format", choices=["summary", "mermaid", "dot"], default="summary")


def run(options: argparse.Namespace) -> int:
    print(vktrace.onnx.describe(options.model, options.format))
    return 0
