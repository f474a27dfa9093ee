"""The tiers: faster kinds of kernel that a driver may get wrong, and small programs that would show it."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.passes.linalg import panels
from vktrace.compiler.program import Kernel
from vktrace.compiler.target import Target
from vktrace.core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT32
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.ops import views
from vktrace.ops.attention import attention, attention_backward
from vktrace.ops.indexing import argsort, scatter
from vktrace.ops.matmul import matmul, swap_last
from vktrace.ops.reductions import reduce_max, reduce_sum
from vktrace.transforms.loops import scan_p
from vktrace.transforms.subgraphs import subgraph, types_of

SUBGROUPS = "subgroups"
# Attention rounds its weights and slopes to the operands' dtype.
_ATTENTION_TOLERANCES = {FLOAT32: 5e-3, FLOAT16: 5e-3, BFLOAT16: 3e-2}


class Trial(NamedTuple):
    name: str
    function: Callable[..., Sequence[Tensor]]
    arguments: Sequence[np.ndarray]
    # The error that is allowed, as a share of a result's largest element.
    tolerance: float = 0.0
    # If set, it is compiled as if for so many cores. With one, a small product takes a large tile.
    cores: int | None = None


class Tier(NamedTuple):
    # That of its template, but for `SUBGROUPS`.
    name: str
    trials: Callable[[], list[Trial]]
    # The templates that would otherwise be taken before it.
    rivals: frozenset[str] = frozenset()

    def has(self, kernel: Kernel) -> bool:
        return kernel.name == self.name or (self.name == SUBGROUPS and kernel.subgroup_size is not None)

    def is_offered(self, target: Target) -> bool:
        if self.name == SUBGROUPS:
            return target.subgroup_size is not None
        return target.workgroup_matrices if self.name.endswith("nv2") else bool(target.matrix_shapes)

    def without(self, target: Target) -> Target:
        """The target that takes the next tier. Matrices are spread over subgroups, and so go with them."""
        if self.name == SUBGROUPS:
            return replace(target, subgroup_size=None, matrix_shapes=(), workgroup_matrices=False)
        return replace(target, faulty_templates=target.faulty_templates | {self.name})

    def forced(self, target: Target) -> Target:
        """The target on which even small programs take this tier."""
        if self.name == SUBGROUPS:
            return replace(target, matrix_shapes=(), workgroup_matrices=False)
        is_product = self.name.startswith("matmul_")
        return replace(
            target,
            faulty_templates=self.rivals,
            preferred_matmul=self.name.removeprefix("matmul_") if is_product else None,
            model=replace(target.model, most_thin_flops=0),
        )


def _whole(*shape: int, dtype: np.dtype = FLOAT32) -> np.ndarray:
    """Small whole numbers, so that sums are exact in any order."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(dtype)


def _normal(*shape: int, dtype: np.dtype = FLOAT32, seed: int = 0) -> np.ndarray:
    return np.random.default_rng((seed, *shape)).standard_normal(shape).astype(dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *cotangent: Tensor, **params: Any) -> list[Tensor]:
    scale = views.full(ArrayType(q.shape[:1], FLOAT32), q.shape[-1] ** -0.5)
    operands = [q, k, v, scale, mask, views.zeros(mask.type.with_dtype(FLOAT32))]
    results = attention.bind(operands, {"dtype": q.dtype, **params})
    slopes = attention_backward.bind([*operands, *cotangent, *results], params) if cotangent else []
    return [results[0], *slopes]


def _attention(dtype: np.dtype, queries: int = 72, has_gradient: bool = True) -> Trial:
    keys, precision = 100, "tensorfloat32" if dtype == FLOAT32 else "highest"
    q, k, v, cotangent = (
        _normal(2, rows, 32, dtype=dtype, seed=seed)
        for seed, rows in enumerate((queries, keys, keys, queries))
    )
    arguments = [q, k, v, (_normal(2, queries, keys) < 1).astype(BOOL), *[cotangent] * has_gradient]
    function = functools.partial(_attend, precision=precision)
    return Trial(f"attention in {dtype.name}", function, arguments, _ATTENTION_TOLERANCES[dtype])


def _products(*dtypes: np.dtype) -> list[Trial]:
    """Operands in either order, with lengths that fill no whole tile."""
    trials = []
    for dtype in dtypes:
        precision, make, tolerance = (
            ("tensorfloat32", _normal, 2e-3) if dtype == FLOAT32 else ("highest", _whole, 0)
        )

        def plain(a: Tensor, b: Tensor, precision: str = precision) -> list[Tensor]:
            return [matmul(a, b, FLOAT32, precision)]

        def transposed(a: Tensor, b: Tensor, precision: str = precision) -> list[Tensor]:
            return [matmul(swap_last(a), swap_last(b), FLOAT32, precision)]

        name, (a, b) = f"product in {dtype.name}", (make(n, 248, dtype=dtype) for n in (256, 248))
        trials.append(Trial(name, plain, [a, b], tolerance, cores=1))
        a, b = make(192, 72, dtype=dtype), make(88, 192, dtype=dtype)
        trials.append(Trial(f"transposed {name}", transposed, [a, b], tolerance))
    return trials


def _folds(*arrays: Tensor) -> list[Tensor]:
    return [reduction.over(x, [1]) for x in arrays for reduction in (reduce_sum, reduce_max)]


def _whole_loop(start: Tensor) -> list[Tensor]:
    def step(carry: list[Tensor]) -> list[Tensor]:
        (x,) = carry
        return [x + views.restore_axes(reduce_max.over(x, [1]), [1], x.shape)]

    body = subgraph(step, types_of([start]))
    return scan_p.bind(
        [start], {"body": body, "length": 16, "reverse": False, "const_count": 0, "carry_count": 1}
    )


def _decompositions() -> list[Trial]:
    """One panel of LU, and one step towards three diagonals."""
    square, state = _normal(1, 70, 70), [_normal(1, 70), _normal(1, 70, seed=1), _normal(1, 3)]
    step = [np.zeros((), INT32), square + square.swapaxes(1, 2), *state]
    return [
        Trial("pivots", lambda columns: panels.lu.bind([columns], {}), [_normal(1, 8, 150)], 1e-4),
        Trial("reflection", lambda *step: panels.tridiagonal_step.bind(step, {}), step, 1e-4),
    ]


def _subgroup_trials() -> list[Trial]:
    """The sort comes last, because wrong ballots would send its stores astray."""
    places = np.abs(_whole(3000, dtype=INT32))
    return [
        Trial("reductions", _folds, [_whole(37, 100), _whole(3, 5000)]),
        Trial("loop", _whole_loop, [_normal(4, 96)], 1e-5),
        _attention(FLOAT32, queries=1, has_gradient=False),
        *_decompositions(),
        Trial(
            "scatter",
            lambda x, updates, places: [scatter(x, updates, places, mode="add")],
            [_whole(4), _whole(3000), places],
        ),
        Trial("sort", lambda x: [argsort(x)], [_normal(2, 700)]),
    ]


# Subgroups come first, because the others stand on them.
TIERS = (
    Tier(SUBGROUPS, _subgroup_trials),
    Tier("matmul_khr", lambda: _products(FLOAT16, BFLOAT16), frozenset({"matmul_nv2"})),
    Tier("matmul_nv2", lambda: _products(FLOAT16, BFLOAT16), frozenset({"matmul_khr"})),
    Tier("matmul_pieces", lambda: _products(FLOAT32)),
    Tier("matmul_scaled", lambda: _products(FLOAT32)),
    Tier("attention_khr", lambda: [*map(_attention, (FLOAT16, BFLOAT16))], frozenset({"attention_nv2"})),
    Tier("attention_nv2", lambda: [*map(_attention, (FLOAT16, BFLOAT16, FLOAT32))]),
)
