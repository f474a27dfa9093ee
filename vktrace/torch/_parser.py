"""From a functional FX graph of ATen operators to plain steps. All that is unsupported is listed at once."""

from __future__ import annotations

import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx

import vktrace.torch._operators  # noqa: F401
from vktrace.core.errors import UnsupportedError
from vktrace.core.source import SourceLine
from vktrace.torch._operators.control import HIGHER_ORDER
from vktrace.torch._registry import Operator, find_operator
from vktrace.torch._tensors import OUR_DTYPES, uploaded

# These say where a tensor lives, or repeat what the result's dtype says.
_IGNORED = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype", "implicit"}
# What a graph does to sizes, besides the functions of `operator` and `math`.
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    torch.sym_max: max,
    torch.sym_min: min,
    torch.sym_float: float,
    torch.sym_int: int,
    torch.sym_not: operator.not_,
    torch.sym_sum: sum,
    torch.sym_ite: lambda condition, x, y: x if condition else y,
    torch._sym_sqrt: math.sqrt,
    round: round,
}
_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')


@dataclass(frozen=True)
class Name:
    """An argument that an input or an earlier step gives. `dtype` is None unless it is one tensor."""

    name: str
    dtype: np.dtype | None


@dataclass(frozen=True)
class Step:
    name: str
    title: str
    # None for Python's own functions, which take sizes or pick one of several results.
    operator: Operator | None
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # A dtype for a tensor, a list for several results, and None for anything else.
    dtypes: Any
    source: SourceLine | None


@dataclass(frozen=True, eq=False)
class Body:
    inputs: tuple[Name, ...]
    constants: dict[str, Any]
    steps: tuple[Step, ...]
    outputs: tuple[Any, ...]


def _dtypes_of(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_dtypes_of(each) for each in value]
    return OUR_DTYPES.get(value.dtype) if isinstance(value, torch.Tensor) else None


def _name(node: fx.Node) -> Name:
    found = _dtypes_of(node.meta.get("val"))
    return Name(node.name, None if isinstance(found, list) else found)


def _plain(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return [_plain(each) for each in argument]
    return _name(argument) if isinstance(argument, fx.Node) else argument


def _source(node: fx.Node) -> SourceLine | None:
    """The innermost line of the module's code, outside PyTorch if there is one."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(torch.__path__[0])] or frames
    return SourceLine(own[-1][0], int(own[-1][1]), own[-1][2]) if own else None


def _is_plainly_stored(x: torch.Tensor) -> bool:
    return bool(x.is_contiguous() and x.storage_offset() == 0)


class _Parser:
    def __init__(self) -> None:
        self.refusals: defaultdict[str, list[fx.Node]] = defaultdict(list)

    def body(self, module: fx.GraphModule) -> Body:
        inputs, constants, steps = [], {}, []
        for node in module.graph.nodes:
            value = node.meta.get("val")
            if isinstance(value, torch.Tensor) and value.dtype not in OUR_DTYPES:
                self.refusals[f"the dtype {value.dtype}"].append(node)
            elif isinstance(value, torch.Tensor) and value.layout != torch.strided:
                self.refusals[f"the layout {value.layout}"].append(node)
            if node.op == "placeholder":
                inputs.append(_name(node))
            elif node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                constants[node.name] = self.body(held) if isinstance(held, fx.GraphModule) else _real(held)
            elif node.op != "output" and (step := self._step(node)):
                steps.append(step)
        outputs = _plain(module.graph.output_node().args[0])
        return Body(
            tuple(inputs), constants, tuple(steps), tuple(outputs if isinstance(outputs, list) else [outputs])
        )

    def _step(self, node: fx.Node) -> Step | None:
        target: Any = node.target
        args, kwargs = list(node.args), dict(node.kwargs)
        found = find_operator(target) or HIGHER_ORDER.get(target)
        if found is not None:
            function, title = found.function, str(target)
            if isinstance(target, torch._ops.OpOverload):
                args, kwargs = self._by_schema(node, found)
        elif target in _ON_SIZES or getattr(target, "__module__", None) in ("_operator", "math"):
            function, title = _ON_SIZES.get(target, target), target.__name__
        else:
            self.refusals[f"the operator {target}"].append(node)
            return None
        if target is torch.ops.aten.as_strided.default and not _is_plainly_stored(args[0].meta["val"]):
            self.refusals[f"{target} of a tensor that is not contiguous"].append(node)
        named = {name: _plain(value) for name, value in kwargs.items()}
        results = _dtypes_of(node.meta.get("val"))
        return Step(node.name, title, found, function, tuple(_plain(args)), named, results, _source(node))

    def _by_schema(self, node: fx.Node, found: Operator) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = list(node.args), {}
        for parameter in node.target._schema.arguments[len(args) :]:
            value = node.kwargs.get(parameter.name, parameter.default_value)
            if not parameter.kwarg_only:
                args.append(value)
            elif parameter.name in _IGNORED:
                continue
            elif parameter.name in found.keywords:
                kwargs[parameter.name] = value
            elif value != parameter.default_value:
                self.refusals[f"{node.target} with {parameter.name}={value!r}"].append(node)
        return args, kwargs


def _real(tensor: torch.Tensor) -> Any:
    # `torch.compile` calls its back end with fake tensors switched on.
    with torch._subclasses.fake_tensor.unset_fake_temporarily():
        return uploaded(tensor)


def parse(module: fx.GraphModule) -> Body:
    parser = _Parser()
    body = parser.body(module)
    if parser.refusals:
        lines = []
        for what, nodes in sorted(parser.refusals.items()):
            source = next(filter(None, map(_source, nodes)), None)
            uses = "1 use" if len(nodes) == 1 else f"{len(nodes)} uses"
            lines.append(f"- {what} ({uses}{f', as at {source.file}:{source.line}' if source else ''})")
        raise UnsupportedError("\n".join(["vktrace cannot run this module. It lacks:", *lines]))
    return body
