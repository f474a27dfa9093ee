"""Finds out, at load, what a model uses its inputs and initializers for."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from vktrace.core import dtypes
from vktrace.onnx._parser import Body, Initializer, Step
from vktrace.onnx._ports import Port
from vktrace.onnx._registry import Frozen, Static

# No list of sizes, axes or scales is longer.
_LONGEST_LIST = 64
_READS_ONLY_SHAPES = ("Shape", "Size")


def _is_short_list(shape: Sequence[Any] | None, dtype: Any) -> bool:
    """Whether a value could be a list of sizes, rather than data."""
    if shape is None or not all(isinstance(length, int) for length in shape):
        return dtype == dtypes.INT64 and len(shape or ()) <= 1
    return len(shape) <= 1 and math.prod(shape) <= _LONGEST_LIST


def _in_role(step: Step, role: Any) -> Iterator[str]:
    if step.operator is not None:
        yield from (name for n, name in enumerate(step.inputs) if name and step.operator.role(n) is role)


def static_names(body: Body, ports: Sequence[Port], stored: Mapping[str, Initializer]) -> set[str]:
    """The inputs and initializers that decide a shape or an axis with no help from any data.

    Other values that decide a shape are computed on the device when they are needed.
    """
    plain = [port for port in ports if not (port.is_sequence or port.is_optional)]
    short = [port.name for port in plain if _is_short_list(port.shape, port.dtype)]
    short += [name for name, x in stored.items() if _is_short_list(tuple(x.dims), None)]
    return _follow(body, {name: frozenset({name}) for name in short})


def _follow(body: Body, sources: dict[str, frozenset[str]]) -> set[str]:
    """`sources` has, for each value that the host can compute, the short lists that it comes from."""
    found: set[str] = set()
    sources.update(dict.fromkeys(body.constants, frozenset()))
    for step in body.steps:
        for name in _in_role(step, Static):
            found.update(sources.get(name, ()))
        for inner in step.subgraphs:
            found |= _follow(inner, {name: sources[name] for name in inner.captures if name in sources})
        if step.function is not None:
            pairs = zip(step.function.inputs, step.inputs, strict=False)
            found |= _follow(step.function, {inner: sources[x] for inner, x in pairs if x in sources})
        if step.op_type in _READS_ONLY_SHAPES:
            sources.update(dict.fromkeys(step.outputs, frozenset()))
        elif (reads := step.reads) <= sources.keys():
            sources.update(dict.fromkeys(step.outputs, frozenset().union(*(sources[x] for x in reads))))
    return found


def frozen_names(body: Body) -> set[str]:
    """Values that training must leave alone."""
    found: set[str] = set()
    for step in body.steps:
        found.update(_in_role(step, Frozen))
        for inner in step.subgraphs:
            found |= frozen_names(inner) & inner.captures
        if step.function is not None:
            inside = frozen_names(step.function)
            found.update(
                x for inner, x in zip(step.function.inputs, step.inputs, strict=False) if inner in inside
            )
    return found


def filter_names(body: Body) -> set[str]:
    """Values that serve as a convolution's filters, and as nothing else."""
    uses: defaultdict[str, set[bool]] = defaultdict(set)
    for step in body.steps:
        for name in step.reads:
            uses[name].add(step.op_type == "Conv" and step.operator is not None and name == step.inputs[1])
    return {name for name, kinds in uses.items() if kinds == {True}}


def _summed_axis(step: Step, position: int) -> int | None:
    """The axis of an input that a product sums over. A table's rows count as such, as they are read whole."""
    match step.op_type, position:
        case "MatMul", 0 | 1:
            return -1 - position
        case "Gemm" | "FusedGemm" | "FusedMatMul", 0 | 1:
            is_transposed = bool(step.attributes.get(("transA", "transB")[position]))
            return -1 - (position ^ is_transposed)
        case "Attention", 1 if "num_heads" in step.attributes:
            return -2
        case "Gather", 0 if step.attributes.get("axis") == 0:
            return -1
        case "EmbedLayerNormalization", 2:
            return -1
    return None


def _summed_axes(body: Body) -> defaultdict[str, list[int | None]]:
    """For each value, `_summed_axis` of each of its uses."""
    uses: defaultdict[str, list[int | None]] = defaultdict(list, {name: [None] for name in body.outputs})
    for step in reversed(body.steps):
        for inner in step.subgraphs:
            inside = _summed_axes(inner)
            for name in inner.captures:
                uses[name] += inside[name]
        if step.function is not None:
            inside = _summed_axes(step.function)
            for formal, name in zip(step.function.inputs, step.inputs, strict=False):
                uses[name] += inside[formal]
        elif step.op_type == "Identity":
            uses[step.inputs[0]] += uses[step.outputs[0]]
        elif step.op_type == "Transpose" and step.attributes.get("perm", [1, 0]) == [1, 0]:
            uses[step.inputs[0]] += [axis and -3 - axis for axis in uses[step.outputs[0]]]
        elif step.op_type not in _READS_ONLY_SHAPES:
            for position, name in enumerate(step.inputs):
                uses[name].append(_summed_axis(step, position))
    return uses


def matrix_axes(body: Body) -> dict[str, int]:
    """Values that only products and lookups read, each with the axis that its last use sums over."""
    return {name: axes[0] for name, axes in _summed_axes(body).items() if axes and axes[0] and all(axes)}


def packed_products(body: Body) -> dict[str, Step]:
    """The MatMulNBits nodes that have weights to themselves, under the names of those."""
    readers = Counter([*body.outputs, *(name for step in body.steps for name in step.reads)])
    return {
        step.inputs[1]: step
        for step in body.steps
        if step.op_type == "MatMulNBits" and step.operator is not None and readers[step.inputs[1]] == 1
    }
