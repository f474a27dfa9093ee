"""Checks for a user's own functions: Vulkan against NumPy, and derivatives against finite differences."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from vktrace.core import dtypes, reference, tree
from vktrace.core.errors import ArgumentError, DeviceError, VktraceError
from vktrace.core.graph import Graph, Node, Value, remove_dead_nodes, without_effects
from vktrace.core.key_dtype import KEY_RECORD, words_of
from vktrace.core.tensor import Tensor, host_data, type_of
from vktrace.core.tracing import trace, trace_tree
from vktrace.core.types import ArrayType
from vktrace.runtime.device import Device
from vktrace.runtime.devices import current_device
from vktrace.transforms.forward import jvp
from vktrace.transforms.reverse import vjp

__all__ = ["MismatchError", "assert_matches_numpy", "check_grads"]

_TOLERANCES = {dtypes.FLOAT64: 1e-11, dtypes.FLOAT32: 1e-4, dtypes.FLOAT16: 4e-3, dtypes.BFLOAT16: 3e-2}


class MismatchError(VktraceError, AssertionError):
    """Two answers that should agree do not."""


def _doubled(x: Any) -> np.ndarray:
    return np.asarray(x, np.complex128 if np.iscomplexobj(x) else np.float64)


def _difference(got: np.ndarray, wanted: np.ndarray, rtol: float | None, atol: float | None) -> str | None:
    """How `got` differs from `wanted`, in words, if it does."""
    if got.dtype == KEY_RECORD:
        got, wanted = words_of(got), words_of(wanted)
    if got.dtype.kind in "biu":
        wrong = got != wanted
    else:
        part = dtypes.real_of(got.dtype)
        rtol = _TOLERANCES[part] if rtol is None else rtol
        got, wanted = _doubled(got), _doubled(wanted)
        if atol is None:
            # Not the largest, or one masked score of -1e30 would excuse every other element.
            sizes = np.abs(wanted[np.isfinite(wanted) & (wanted != 0)])
            atol = rtol * float(np.median(sizes)) if sizes.size else 0.0
        subnormal = float(np.finfo(dtypes.widened(part)).tiny)
        wrong = ~np.isclose(got, wanted, rtol, atol + subnormal, equal_nan=True)
    if not wrong.any():
        return None
    first = tuple(map(int, np.argwhere(wrong)[0]))
    digits = 8 if rtol is None or rtol > 1e-7 else 17
    return (
        f"{wrong.sum():,} of {wrong.size:,} elements differ. "
        f"The first, at {first}, is {got[first]:.{digits}g} but should be {wanted[first]:.{digits}g}."
    )


def _traced(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Graph, list[np.ndarray]]:
    (graph, captured), _ = trace_tree(function, args)
    if captured:
        raise ArgumentError("A check needs values, so it cannot run inside `jit`, `grad` or `vmap`.")
    leaves = tree.flatten(tuple(args))[0]
    return remove_dead_nodes(without_effects(graph)), [host_data(leaf, type_of(leaf)) for leaf in leaves]


def _with_calls_inlined(graph: Graph) -> Graph:
    """The lines inside a `checkpoint` or a function with a custom derivative say more than its own."""

    def visit(node: Node, operands: list[Tensor]) -> list[Tensor]:
        if node.primitive.expand is not None and "body" in node.params:
            return node.params["body"].interpret(operands, visit)
        return node.apply(operands)

    return trace(lambda *inputs: graph.interpret(inputs, visit), graph.input_types).graph


def _first_wrong_node(graph: Graph, compare: Callable[[Graph], str | None]) -> tuple[Node, str | None]:
    """Bisect on where the graph is cut off. Showing every value at once would undo the fusion on trial."""

    def cut(count: int) -> Graph:
        needed: set[Value] = {*graph.outputs, *(x for node in graph.nodes[count:] for x in node.inputs)}
        crossing = tuple(x for node in graph.nodes[:count] for x in node.outputs if x in needed)
        return replace(graph, nodes=graph.nodes[:count], outputs=crossing)

    right, wrong, found = 0, len(graph.nodes), None
    while wrong - right > 1:
        middle = (right + wrong) // 2
        if (difference := compare(cut(middle))) is None:
            right = middle
        else:
            wrong, found = middle, difference
    return graph.nodes[wrong - 1], found


def assert_matches_numpy(
    f: Callable[..., Any],
    *args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    device: Device | None = None,
) -> None:
    """Run `f(*args)` on Vulkan and with NumPy. If they differ, name the first operation that does.

    Integers and booleans must be equal. For floats, `rtol` defaults to 1e-11 for float64, 1e-4 for float32,
    4e-3 for float16 and 3e-2 for bfloat16, and `atol` to `rtol` times the median size of an array's elements.
    A complex number has the tolerance of its parts, which applies to the magnitude of the difference.

    >>> assert_matches_numpy(lambda x: jnp.tanh(x) @ x.T, np.ones((3, 5), np.float32))
    """
    chosen = device or current_device()
    if chosen.platform == "numpy":
        raise DeviceError("assert_matches_numpy would compare NumPy with itself. Choose a Vulkan device.")
    graph, arguments = _traced(f, args)

    def compare(graph: Graph) -> str | None:
        answers = zip(chosen.compile(graph)(arguments), reference.evaluate(graph, arguments), strict=True)
        for value, (buffer, wanted) in zip(graph.outputs, answers, strict=True):
            if difference := _difference(buffer.read(wanted.shape, wanted.dtype), wanted, rtol, atol):
                return f"In {value.type}, {difference}"
        return None

    if (overall := compare(graph)) is None:
        return
    lines = [f"{chosen.name} and NumPy disagree. {overall}"]
    if (inlined := remove_dead_nodes(_with_calls_inlined(graph))).nodes:
        node, own = _first_wrong_node(inlined, compare)
        operands = ", ".join(str(value.type) for value in node.inputs)
        lines.append(f"The first operation that differs is {node.primitive}({operands}). {own or ''}".strip())
        lines += [f"at {node.source}"] if node.source else []
    raise MismatchError("\n  ".join(lines))


def _in_double_precision(function: Callable[..., Any], types: Sequence[Any], data: Sequence[Any]) -> Any:
    graph = trace_tree(function, types)[0].graph
    token = reference.double_precision.set(True)
    try:
        return reference.evaluate(remove_dead_nodes(without_effects(graph)), data)
    finally:
        reference.double_precision.reset(token)


def check_grads(
    f: Callable[..., Any],
    args: Sequence[Any],
    order: int = 1,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float = 1e-6,
    rtol: float = 1e-4,
    eps: float = 1e-6,
) -> None:
    """Compare the derivatives of `f` at `args`, up to `order`, with finite differences of step `eps`.

    Everything is evaluated by NumPy in float64, so this tests the rules and not the device. `modes` holds
    "fwd", "rev" or both; a `custom_vjp` has only "rev". Integer and boolean arguments are held fixed.

    >>> check_grads(lambda x, y: jnp.sin(x) * y, (0.5, 2.0), order=2)
    """
    if not isinstance(args, tuple | list):
        raise ArgumentError("check_grads takes the arguments as a tuple.", "write `check_grads(f, (x,))`.")
    if order < 1 or not modes or not set(modes) <= {"fwd", "rev"}:
        raise ArgumentError(f'check_grads needs order >= 1 and modes "fwd" or "rev", not {order}, {modes!r}.')
    leaves, structure = tree.flatten(tuple(args))
    varied = [number for number, leaf in enumerate(leaves) if type_of(leaf).dtype in dtypes.INEXACT]
    if not varied or any(type_of(leaves[number]).dtype in dtypes.HALVES for number in varied):
        raise ArgumentError(
            "check_grads needs float32, float64 or complex arguments: 16 bits and integers lose a step."
        )

    def flat(*floats: Tensor) -> list[Tensor]:
        given = dict(zip(varied, floats, strict=True))
        results = f(*structure.unflatten(given.get(number, leaf) for number, leaf in enumerate(leaves)))
        return [result for result in tree.flatten_tensors(results)[0] if result.dtype in dtypes.INEXACT]

    point = [_doubled(leaves[number]) for number in varied]
    types = [ArrayType(x.shape, x.dtype) for x in (type_of(leaves[number]) for number in varied)]
    _check_derivatives(flat, point, types, order, modes, (atol, rtol, eps), "")


def _check_derivatives(
    f: Callable[..., list[Tensor]],
    point: list[np.ndarray],
    types: list[ArrayType],
    order: int,
    modes: Sequence[str],
    tolerances: tuple[float, float, float],
    of: str,
) -> None:
    (atol, rtol, eps), rng, count = tolerances, np.random.default_rng(order), len(point)

    results = [ArrayType(y.shape, y.dtype) for y in trace_tree(f, types)[0].graph.output_types]
    if not results or any(y.dtype in dtypes.HALVES for y in results):
        raise ArgumentError("check_grads needs a function with float32, float64 or complex results.")

    def noise(x: ArrayType) -> np.ndarray:
        real = rng.standard_normal(x.shape)
        return np.asarray(real + 1j * rng.standard_normal(x.shape) if x.dtype in dtypes.COMPLEX else real)

    def forward(*both: Tensor) -> list[Tensor]:
        return jvp(f, both[:count], both[count:])[1]

    def reverse(*both: Tensor) -> list[Tensor]:
        return list(vjp(f, *both[:count])[1](list(both[count:])))

    def dot(xs: Sequence[np.ndarray], ys: Sequence[np.ndarray]) -> np.ndarray:
        # A cotangent pairs with a tangent without a conjugate, as in JAX.
        return np.asarray(sum(np.sum(x * y).real for x, y in zip(xs, ys, strict=True)))

    direction = list(map(noise, types))
    after, before = (
        _in_double_precision(
            f, types, [np.asarray(x + step * v) for x, v in zip(point, direction, strict=True)]
        )
        for step in (eps, -eps)
    )
    slopes = [np.asarray((a - b) / (2 * eps)) for a, b in zip(after, before, strict=True)]
    weights = list(map(noise, results))
    for mode in modes:
        if mode == "fwd":
            name, derivative, extended, declared = "forward", forward, point + direction, types + types
            pairs = list(zip(_in_double_precision(forward, declared, extended), slopes, strict=True))
        else:
            name, derivative, extended, declared = "reverse", reverse, point + weights, types + results
            pairs = [
                (dot(_in_double_precision(reverse, declared, extended), direction), dot(weights, slopes))
            ]
        for got, wanted in pairs:
            problem = _difference(got, wanted, rtol, atol) if np.isfinite(got).all() else "It is not finite."
            if problem:
                raise MismatchError(f"The {name} derivative{of} fails against finite differences. {problem}")
        if order > 1:
            inner = f" of the {name} derivative{of}"
            _check_derivatives(derivative, extended, declared, order - 1, modes, tolerances, inner)
