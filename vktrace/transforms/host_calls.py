"""The primitives with which a running program calls Python, and waits for the results."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from vktrace.core.graph import Graph, uses
from vktrace.core.options import has_x64
from vktrace.core.primitive import Primitive
from vktrace.core.reference import double_precision
from vktrace.core.source import SourceLine, attributed_to
from vktrace.core.tensor import Tensor, host_data, type_of
from vktrace.core.types import ArrayType
from vktrace.ops import views
from vktrace.ops.linalg.spectral import eig_p
from vktrace.transforms.loops import scan_p
from vktrace.transforms.subgraphs import Flags, chosen, split, subgraph, types_of

VMAP_METHODS = ("sequential", "sequential_unrolled", "expand_dims", "broadcast_all", "legacy_vectorized")
# The compiler knows a node by its first result, so a call or a branch that has none gets this one.
TOKEN = ArrayType((0,), dtypes.BOOL)


@dataclass(frozen=True, repr=False)
class HostFunction:
    """Python's side of a call. `function` maps NumPy arrays, which it may keep, to a list of results."""

    function: Callable[..., Sequence[Any]] = field(compare=False)
    # Equal only where the functions do the same, so that a graph traced again finds its compiled program.
    identity: Hashable
    name: str
    source: SourceLine | None = None

    def __call__(self, operands: Sequence[np.ndarray], types: Sequence[ArrayType]) -> list[np.ndarray]:
        results = self.function(*operands)
        with attributed_to(self.source):
            pairs = enumerate(zip(results, types, strict=True))
            return [self._checked(number, result, type) for number, (result, type) in pairs]

    def _checked(self, number: int, result: Any, declared: ArrayType) -> np.ndarray:
        role = f"Result {number} of the callback `{self}`"
        try:
            found = type_of(result)
        except (ArgumentError, DTypeError) as error:
            raise ArgumentError(f"{role} is not an array. {error.args[0]}") from None
        if found.shape != declared.shape:
            raise ShapeError(f"{role} has the shape {found.shape}, but was declared as {declared}.")
        # NumPy's 64-bit results narrow, as arguments do, unless they were declared so.
        if declared.dtype not in (found.dtype, own := getattr(result, "dtype", found.dtype)):
            raise DTypeError(
                f"{role} has the dtype {own}, but was declared as {declared}.",
                f"convert it with `np.asarray(result, jnp.{declared.dtype})`.",
            )
        return np.array(host_data(result, ArrayType(declared.shape, declared.dtype)), order="C")

    def __repr__(self) -> str:
        return self.name


def _call_type(*operands: ArrayType, results: tuple[ArrayType, ...], **params: Any) -> Sequence[ArrayType]:
    return results or (TOKEN,)


def _call_numpy(
    *operands: np.ndarray, function: HostFunction, results: tuple[ArrayType, ...], **params: Any
) -> list[np.ndarray]:
    # The reference may hold float32 as float64. The copy also keeps the function from changing an array.
    narrows = double_precision.get() and not has_x64()
    own = [
        np.array(x, dtypes.of_host(x.dtype) if narrows and x.dtype.kind in "fc" else None) for x in operands
    ]
    return function(own, results) or [np.zeros(TOKEN.shape, TOKEN.dtype)]


def _no_derivative(operands: Sequence[Tensor], others: Any, function: HostFunction, **params: Any) -> Any:
    raise ArgumentError(
        f"The callback `{function}` has no derivative, because vktrace cannot look inside it.",
        "call it in a function that has a `custom_jvp` or a `custom_vjp`, or apply `lax.stop_gradient` "
        "to its arguments.",
    )


def _call_batch(operands: Sequence[Tensor], batched: Flags, size: int, **params: Any) -> Any:
    method, has_axis = params["vmap_method"], [True] * max(len(params["results"]), 1)
    if method is None:
        raise UnsupportedError(
            f"The callback `{params['function']}` is under vmap, and has no `vmap_method`.",
            'pass "sequential" to call it for each example, or "expand_dims" if it takes a batch.',
        )
    if method.startswith("sequential"):
        return _one_at_a_time(operands, batched, size, params), has_axis
    if method != "legacy_vectorized":
        operands = views.with_batch_axis(operands, batched, size if method == "broadcast_all" else 1)
    results = tuple(type.with_shape((size, *type.shape)) for type in params["results"])
    return pure_call_p.bind(operands, {**params, "results": results}), has_axis


def _one_at_a_time(operands: Sequence[Tensor], batched: Flags, size: int, params: Any) -> list[Tensor]:
    shared, mapped = chosen(operands, [not flag for flag in batched]), chosen(operands, batched)

    def step(inputs: list[Tensor]) -> list[Tensor]:
        groups = [iter(group) for group in split(inputs, len(shared))]
        return pure_call_p.bind([next(groups[flag]) for flag in batched], params)

    body = subgraph(step, [*types_of(shared), *(x.type.with_shape(x.shape[1:]) for x in mapped)])
    loop = {"body": body, "length": size, "reverse": False, "const_count": len(shared), "carry_count": 0}
    return scan_p.bind([*shared, *mapped], loop)


# (*operands) -> what the `HostFunction` returns for them, which has the types `results`. The compiler may
# drop or merge it, but never runs it ahead of time, or outside its branch.
pure_call_p: Primitive = Primitive(
    "pure_callback",
    infer=_call_type,
    numpy=_call_numpy,
    joint_jvp=_no_derivative,
    joint_vjp=_no_derivative,
    joint_batch=_call_batch,
)
# The same, but it runs exactly once each time that it is reached, and in order with the others of its kind.
io_call_p: Primitive = Primitive(
    "io_callback", infer=_call_type, numpy=_call_numpy, joint_jvp=_no_derivative, has_effect=True
)
HOST_CALLS = (pure_call_p, io_call_p)


def call_host(
    function: HostFunction,
    operands: Sequence[Tensor],
    results: Sequence[ArrayType],
    *,
    has_effect: bool = False,
    vmap_method: str | None = None,
) -> list[Tensor]:
    """Bind a call, and return one tensor for each of `results`."""
    params = {"function": function, "results": tuple(results), "vmap_method": vmap_method}
    return (io_call_p if has_effect else pure_call_p).bind(operands, params)[: len(results)]


def calls_host(graph: Graph) -> bool:
    return uses(graph, (*HOST_CALLS, eig_p))
