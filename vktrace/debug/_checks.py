"""Checks that a `with` block switches on: for NaN, and for indices out of range."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from vktrace.calls.modes import Mode, settings
from vktrace.core import dtypes, reference
from vktrace.core.errors import UnsupportedError, UsageError
from vktrace.core.graph import Graph, Node, remove_dead_nodes, without_effects
from vktrace.core.primitive import constant
from vktrace.core.source import attributed_to, user_line
from vktrace.ops.elementwise import Elementwise
from vktrace.runtime.device import Buffer, Device, Executable
from vktrace.transforms.branches import cond_p
from vktrace.transforms.loops import scan_p, while_p
from vktrace.transforms.subgraphs import split


class NanError(UsageError, FloatingPointError):
    """Under `check_nans`, an operation made a NaN that reached a result."""


class _Origin(NamedTuple):
    # Counts the operations that ran before it.
    time: int
    node: Node
    detail: str
    is_nested: bool


class _Known(NamedTuple):
    data: np.ndarray
    # The first operation that made a NaN in `data`. None if it has none, or only those that it was given.
    origin: _Origin | None = None


def _nans(x: np.ndarray) -> np.ndarray:
    return np.isnan(x) if x.dtype in dtypes.INEXACT else np.zeros(x.shape, bool)


def _earliest(values: Sequence[_Known]) -> _Origin | None:
    return min((x.origin for x in values if x.origin), key=lambda origin: origin.time, default=None)


class _Search:
    """Runs a graph on the host, and follows each NaN from where it is made.

    A NaN that is discarded, as by `where(x > 0, log(x), 0)`, is not followed further.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.time, self.depth = device, 0, -1

    def run(self, graph: Graph, arguments: Sequence[_Known]) -> list[_Known]:
        self.depth += 1
        results = graph.interpret(arguments, self._visit)
        self.depth -= 1
        return results

    def _visit(self, node: Node, operands: list[_Known]) -> list[_Known]:
        params = node.params
        if node.primitive is cond_p:
            return self.run(params["branches"][int(operands[0].data)], operands[1:])
        if node.primitive is while_p:
            consts, carry = split(operands, params["const_count"])
            while self.run(params["condition"], [*consts, *carry])[0].data:
                carry = self.run(params["body"], [*consts, *carry])
            return carry
        if node.primitive is scan_p and params["length"]:
            return self._scan(operands, **params)
        if node.primitive.expand is not None and "body" in params:
            return self.run(params["body"], operands)
        self.time += 1
        results = self._evaluate(node, [x.data for x in operands])
        return [_Known(result, self._origin(node, operands, result)) for result in results]

    def _scan(
        self,
        operands: list[_Known],
        body: Graph,
        length: int,
        reverse: bool,
        const_count: int,
        carry_count: int,
    ) -> list[_Known]:
        (consts, carry, xs), rows = split(operands, const_count, carry_count), []
        for step in reversed(range(length)) if reverse else range(length):
            x = [_Known(data[step, ...], origin if _nans(data[step]).any() else None) for data, origin in xs]
            carry, y = split(self.run(body, [*consts, *carry, *x]), carry_count)
            rows.append(y)
        columns = zip(*(rows[::-1] if reverse else rows), strict=True)
        return [*carry, *(_Known(np.stack([y.data for y in ys]), _earliest(ys)) for ys in columns)]

    def _evaluate(self, node: Node, operands: list[np.ndarray]) -> list[np.ndarray]:
        try:
            return reference.evaluate_node(node, operands)
        except UnsupportedError:  # A user's kernel may mean nothing to NumPy.
            given = dict(zip(node.inputs, operands, strict=True))
            buffers = self.device.compile(Graph(tuple(given), (node,), node.outputs))(list(given.values()))
            return [x.read(y.type.shape, y.type.dtype) for x, y in zip(buffers, node.outputs, strict=True)]

    def _origin(self, node: Node, operands: list[_Known], result: np.ndarray) -> _Origin | None:
        fresh = _nans(result)
        if node.primitive is constant or not fresh.any():
            return None
        if isinstance(node.primitive, Elementwise):
            passed_on = [x for x in operands if (_nans(x.data) & fresh).any()]
            for x in passed_on:
                fresh = fresh & ~_nans(x.data)
            if (inherited := _earliest(passed_on)) or not fresh.any():
                return inherited
            place = tuple(map(int, np.argwhere(fresh)[0]))
            detail = f"({', '.join(str(x.data[place]) for x in operands)})" + (
                f" at {place}" if place else ""
            )
        elif any(_nans(x.data).any() for x in operands) or node.params.get("fill") != node.params.get("fill"):
            return _earliest(operands)
        else:
            detail = f"({', '.join(str(value.type) for value in node.inputs)})"
        return _Origin(self.time, node, detail, self.depth > 0)


class _NanChecked(Executable):
    def __init__(self, inner: Executable, device: Device, graph: Graph, is_library: bool) -> None:
        self._inner, self._device, self._is_library = inner, device, is_library
        self._graph = remove_dead_nodes(without_effects(graph))

    def __call__(self, arguments: Sequence[Buffer | np.ndarray]) -> list[Buffer]:
        graph, buffers = self._graph, self._inner(arguments)
        spoilt = [
            number
            for number, (buffer, type) in enumerate(zip(buffers, graph.output_types, strict=True))
            if type.dtype in dtypes.INEXACT and np.isnan(buffer.read(type.shape, type.dtype)).any()
        ]
        if not spoilt:
            return buffers
        given = [
            _Known(x.read(type.shape, type.dtype) if isinstance(x, Buffer) else x)
            for x, type in zip(arguments, graph.input_types, strict=True)
        ]
        with np.errstate(all="ignore"):
            results = _Search(self._device).run(graph, given)
        if origin := _earliest([results[number] for number in spoilt]):
            # A library function is traced once, at whichever of the user's lines happened to call it first.
            is_stale = self._is_library and not origin.is_nested
            with attributed_to(user_line() if is_stale else origin.node.source):
                raise NanError(f"{origin.node.primitive}{origin.detail} made a NaN.")
        if not all(_nans(results[number].data).any() for number in spoilt):
            raise NanError(
                f"{self._device.name} made a NaN where NumPy makes none.",
                "find the operation with `vktrace.testing.assert_matches_numpy`.",
            )
        return buffers


@contextlib.contextmanager
def check_nans(enable: bool = True) -> Iterator[None]:
    """Inside, a call that returns a NaN raises `NanError`, which names the operation and line that made it.

    A NaN that was passed in, or written as a constant, raises nothing. It applies to this thread.

    >>> with vktrace.debug.check_nans():
    ...     y = jnp.log(jnp.ones(3))
    """
    with settings.overridden("mode", settings.mode._replace(wrap=_NanChecked if enable else None)):
        yield


def check_nans_everywhere(enable: bool) -> None:
    """Like `check_nans`, for every thread that is not inside one of these blocks."""
    settings.set_everywhere("mode", Mode(wrap=_NanChecked if enable else None))


@contextlib.contextmanager
def check_indices(enable: bool = True) -> Iterator[None]:
    """Inside, `x[i]` and `x.at[i]` raise `IndexError` out of range, unless they are given a `mode`.

    It applies to this thread.

    >>> with vktrace.debug.check_indices():
    ...     y = jnp.ones(3)[2]
    """
    with settings.overridden("mode", settings.mode._replace(checks_indices=enable)):
        yield
