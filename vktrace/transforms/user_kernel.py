"""`kernel`, which puts a user's own compute shader into a graph."""

import math
import numbers
import operator
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from vktrace.core import tree
from vktrace.core.errors import ArgumentError, DTypeError, ShapeError, UnsupportedError
from vktrace.core.primitive import Primitive, as_tensor
from vktrace.core.tensor import Tensor, declared_type
from vktrace.core.types import ArrayType
from vktrace.transforms.loops import scan_p
from vktrace.transforms.subgraphs import chosen, split, subgraph, types_of

# Each array takes a slot in the push constants.
MAX_ARRAYS = 60

_COMMENT = re.compile(r"//.*|/\*[\s\S]*?\*/")
_INNERMOST_SUBSCRIPT = re.compile(r"\[[^][]*\]")
_INPUT_WRITE = re.compile(
    r"\b(in\d+)\s*@\s*(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|atomic\w+\s*\(\s*(in\d+)\b"
)
_COMMUNICATION = re.compile(r"\batomic[A-Z]|coherent\b|\bvolatile\b|\bmemoryBarrier(?!Shared)")

Extent = tuple[int, int, int]


@dataclass(frozen=True, repr=False)
class UserKernel:
    name: str
    glsl: str
    results: tuple[ArrayType, ...]
    grid: Extent
    workgroup: Extent
    reference: Callable[..., Any] | None = None
    flops: int = 0

    def __repr__(self) -> str:
        return self.name

    @property
    def may_communicate(self) -> bool:
        """Whether one workgroup could see what another writes."""
        return bool(_COMMUNICATION.search(_COMMENT.sub("", self.glsl)))


def _kernel_type(*operands: ArrayType, kernel: UserKernel) -> Sequence[ArrayType]:
    arrays = (*operands, *kernel.results)
    if len(arrays) > MAX_ARRAYS:
        raise UnsupportedError(f"A kernel has at most {MAX_ARRAYS} inputs and outputs, not {len(arrays)}.")
    if any(array.dtype.kind == "c" for array in arrays):
        raise DTypeError(
            f"The kernel `{kernel}` cannot take or return complex numbers.",
            "pass `x.real` and `x.imag`, and join the results with `lax.complex`.",
        )
    if any(array.dtype.itemsize > 4 for array in arrays):
        raise DTypeError(f"The kernel `{kernel}` cannot take or return 64-bit integers or floats.")
    if not kernel.results or not all(result.size for result in kernel.results):
        raise ShapeError(f"The kernel `{kernel}` needs at least one output, and none may be empty.")
    return kernel.results


def _kernel_numpy(*operands: np.ndarray, kernel: UserKernel) -> list[np.ndarray]:
    if kernel.reference is None:
        raise UnsupportedError(
            f"NumPy cannot run the GLSL of the kernel `{kernel}`.",
            "give `vktrace.kernel` the same function in NumPy, as `reference=`.",
        )
    results = [np.asarray(result) for result in tree.flatten(kernel.reference(*map(np.array, operands)))[0]]
    if (shapes := [result.shape for result in results]) != [result.shape for result in kernel.results]:
        raise ShapeError(f"The reference of `{kernel}` returned the shapes {shapes}, unlike its `out_shape`.")
    return results


def _no_derivative(operands: Sequence[Tensor], tangents: Sequence[Any], kernel: UserKernel) -> Any:
    raise ArgumentError(
        f"The kernel `{kernel}` has no derivative.", "call it in a function that has a `custom_vjp`."
    )


def _kernel_batch(operands: Sequence[Tensor], batched: Sequence[bool], size: int, kernel: UserKernel) -> Any:
    """The shader is written for one example, so the examples take turns."""
    shared, mapped = chosen(operands, [not flag for flag in batched]), chosen(operands, batched)

    def step(inputs: list[Tensor]) -> list[Tensor]:
        groups = [iter(group) for group in split(inputs, len(shared))]
        return kernel_p.bind([next(groups[flag]) for flag in batched], {"kernel": kernel})

    body = subgraph(step, [*types_of(shared), *(x.type.with_shape(x.shape[1:]) for x in mapped)])
    params = {"body": body, "length": size, "reverse": False, "const_count": len(shared), "carry_count": 0}
    return scan_p.bind([*shared, *mapped], params), [True] * len(kernel.results)


kernel_p: Primitive = Primitive(
    "kernel", infer=_kernel_type, numpy=_kernel_numpy, joint_jvp=_no_derivative, joint_batch=_kernel_batch
)


def _refuse_writes_to_inputs(glsl: str) -> None:
    """glslang does not enforce `readonly` through a buffer reference, so look for the plain cases."""
    text, count = _COMMENT.sub("", glsl), 1
    while count:
        text, count = _INNERMOST_SUBSCRIPT.subn("@", text)
    if found := _INPUT_WRITE.search(text):
        raise ArgumentError(f"A kernel cannot write to `{found[1] or found[2]}`.", "write to `out0`.")


def extent(option: str, counts: Any) -> Extent:
    try:
        given = [
            operator.index(count) for count in (counts if isinstance(counts, tuple | list) else [counts])
        ]
    except TypeError:
        given = []
    if not 1 <= len(given) <= 3 or min(given) < 1:
        raise ArgumentError(f"A kernel's {option} is one to three positive integers, not {counts!r}.")
    x, y, z = (*given, 1, 1)[:3]
    return x, y, z


def checked_flops(flops: Any) -> int:
    if isinstance(flops, bool) or not isinstance(flops, numbers.Real) or not 0 <= float(flops) < math.inf:
        raise ArgumentError(f"A kernel's flops is a finite number that is not negative, not {flops!r}.")
    return math.ceil(float(flops))


def kernel(
    glsl: str,
    *,
    out_shape: Any,
    grid: int | Sequence[int],
    workgroup: int | Sequence[int] = 64,
    reference: Callable[..., Any] | None = None,
    name: str = "kernel",
    flops: float = 0,
) -> Callable[..., Any]:
    """A function of arrays that runs `glsl`, a compute shader with a `main`, in `grid` workgroups.

    The shader sees flat, row-major arrays `in0`, `in1`, ... and `out0`, `out1`, ..., each with constants
    such as `in0_size` and `in0_shape`. It must write all of each output, and stay inside the arrays.
    `out_shape` is anything with a shape and a dtype, or a pytree of them. `reference` is the same function
    in NumPy, for the NumPy device and for `testing.assert_matches_numpy`. `flops` is roughly the arithmetic
    of the whole grid. With it, a long kernel runs in pieces, so that a slow GPU's watchdog does not end it.

    >>> x = jnp.ones(100)
    >>> twice = "void main() { uint i = gl_GlobalInvocationID.x; if (i < in0_size) out0[i] = 2 * in0[i]; }"
    >>> y = vktrace.kernel(twice, out_shape=x, grid=2, reference=lambda x: 2 * x)(x)
    """
    if not isinstance(glsl, str) or not isinstance(name, str):
        raise ArgumentError("A kernel's GLSL and its name are strings.")
    if reference is not None and not callable(reference):
        raise ArgumentError(f"A kernel's reference is a function, not {type(reference).__name__}.")
    _refuse_writes_to_inputs(glsl)
    leaves, structure = tree.flatten(out_shape)
    if not all(hasattr(leaf, "shape") and hasattr(leaf, "dtype") for leaf in leaves):
        raise ArgumentError(
            f"A kernel's out_shape needs shapes and dtypes, but is {out_shape!r:.60}.",
            "use `vktrace.ShapeDtypeStruct(shape, dtype)`.",
        )
    results = tuple(map(declared_type, leaves))
    extents = extent("grid", grid), extent("workgroup", workgroup)
    own = UserKernel(name, glsl, results, *extents, reference, checked_flops(flops))

    def launch(*arrays: Any) -> Any:
        return structure.unflatten(kernel_p.bind([as_tensor(x) for x in arrays], {"kernel": own}))

    return launch
