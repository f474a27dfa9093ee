"""The template for Fourier transforms of lines that fit in shared memory."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.compiler import sizes
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, fill, shared_array
from vktrace.compiler.fusion.access import Survey
from vktrace.compiler.fusion.strides import is_contiguous
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.passes import fourier
from vktrace.compiler.primitives import fourier_lines
from vktrace.compiler.template import Epilogues, Operands, Template
from vktrace.core.graph import Node
from vktrace.core.types import Shape

MAX_TWOS_IN_A_RADIX = 4


def radices(length: int) -> list[int]:
    """Factors of `length`: its twos in few and even groups, and then each odd prime."""
    twos = (length & -length).bit_length() - 1
    groups = sizes.ceil_div(twos, MAX_TWOS_IN_A_RADIX)
    found, rest = [1 << (twos + n) // groups for n in reversed(range(groups))], length >> twos
    for prime in fourier.PRIMES[1:]:
        while rest % prime == 0:
            found.append(prime)
            rest //= prime
    return found


class _Butterfly:
    """Straight-line GLSL for the transform of a few points."""

    def __init__(self, dtype: np.dtype) -> None:
        self.lines: list[str] = []
        self._dtype = dtype

    def _let(self, text: str) -> str:
        self.lines.append(f"Complex b{len(self.lines)} = {text};")
        return f"b{len(self.lines) - 1}"

    def _weighted(self, weights: np.ndarray, names: Sequence[str]) -> str:
        terms = zip(weights, names, strict=True)
        return " + ".join(
            f"{scalars.constant(weight, np.finfo(self._dtype).dtype)} * {x}" for weight, x in terms
        )

    def _turned(self, x: str, step: int, length: int) -> str:
        if 4 * step in (0, length):
            return self._let(f"times_minus_i({x})") if step else x
        return self._let(
            f"times({x}, {scalars.constant(fourier.unit_roots(np.array(step), length), self._dtype)})"
        )

    def transform(self, xs: Sequence[str]) -> list[str]:
        if len(xs) % 2:
            return self._of_odd_length(xs) if len(xs) > 1 else list(xs)
        even, odd = self.transform(xs[::2]), self.transform(xs[1::2])
        pairs = [
            (x, self._turned(y, step, len(xs))) for step, (x, y) in enumerate(zip(even, odd, strict=True))
        ]
        return [self._let(f"{x} {sign} {y}") for sign in "+-" for x, y in pairs]

    def _of_odd_length(self, xs: Sequence[str]) -> list[str]:
        """Frequencies k and -k have the same cosines, and opposite sines."""
        steps = np.arange(1, len(xs) // 2 + 1)
        sums, differences = ([self._let(f"{xs[j]} {sign} {xs[-j]}") for j in steps] for sign in "+-")
        results = [self._let(" + ".join([xs[0], *sums]))] * len(xs)
        for k in steps:
            roots = fourier.unit_roots(k * steps, len(xs))
            cosines = self._let(f"{xs[0]} + {self._weighted(roots.real, sums)}")
            sines = self._let(f"times_minus_i({self._weighted(-roots.imag, differences)})")
            results[k], results[-k] = self._let(f"{cosines} + {sines}"), self._let(f"{cosines} - {sines}")
        return results


def _pass(radix: int, span: int, dtype: np.dtype) -> str:
    butterfly = _Butterfly(dtype)
    results = butterfly.transform([f"x[{r}]" for r in range(radix)])
    lines = [*butterfly.lines, f"points[turn] = Complex[]({', '.join(results)});"]
    return fill("fft/pass.glsl", radix=radix, span=span, butterfly="\n        ".join(lines))


def _place(shape: Shape) -> Index:
    """Of point `k` of the line `line`."""
    sheets, points, columns = shape
    line = variable("line", sheets * columns)
    return ravel([line // columns, variable("k", points), line % columns], shape)


def _runs_across(offset: Index | None) -> bool:
    return offset is not None and is_contiguous(offset, "line") and not is_contiguous(offset, "k")


def _slots(shader: Shader, node: Node) -> dict[str, Any]:
    (*parts, roots), (first, second) = node.inputs, node.outputs
    source, destination = _place(parts[0].type.shape), _place(first.type.shape)
    survey, load, root, store = Survey(shader.fusion.roots), Block(shader), Block(shader), Block(shader)
    survey.element(parts[0], source)
    load.lines.append(f"return Complex({', '.join(load.element(part, source) for part in parts)});")
    root.lines.append(f"return {root.element(roots, variable('k', roots.type.size))};")
    store.define(second, destination, store.let(scalars.glsl_type(second.type.dtype), "frequency.y"))
    store.finish(destination, "frequency.x")
    orders = [order.substitute({"element": destination}) for order in shader.fusion.orders(shader.group)]
    return {
        "load": load.text(),
        "root": root.text(),
        "store": store.text(),
        "loads_across": _runs_across(survey.largest_read.offset if survey.largest_read else None),
        "stores_across": _runs_across(orders[-1] if orders else destination),
    }


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    (sheets, points, columns), dtype = node.inputs[0].type.shape, node.inputs[2].type.dtype
    target, model, all_lines, slots = (
        shader.target,
        shader.target.model,
        sheets * columns,
        _slots(shader, node),
    )
    # Few lines are spread over all cores, but a workgroup that goes across them takes whole sectors.
    fewest = (
        2 * model.sector_bytes // dtype.itemsize if slots["loads_across"] or slots["stores_across"] else 1
    )
    wanted = max(min(model.fourier_points // points, all_lines // target.cores), fewest)
    lines = min(
        wanted, all_lines, 1 << fourier.lines_that_fit(points, dtype.itemsize, target).bit_length() - 1
    )
    factors = radices(points)
    spans = list(itertools.accumulate(factors[:-1], operator.mul, initial=1))
    threads = sizes.round_up(sizes.ceil_div(lines * points, max(*factors, 4)), model.lanes)
    slots |= {name: str(slots[name]).lower() for name in ("loads_across", "stores_across")}
    return shader.launch(
        sizes.ceil_div(all_lines, lines),
        flops=5 * all_lines * points * points.bit_length(),
        shared=[shared_array("held", dtype, lines * fourier.room_for_line(points))],
        threads=min(threads, sizes.workgroup_size(target, model.largest_fourier_workgroup)),
        points=points,
        kept=node.params["count"],
        lines=lines,
        all_lines=all_lines,
        complex=scalars.glsl_type(dtype),
        room=fourier.room_for_line(points),
        gap=fourier.POINTS_BETWEEN_GAPS,
        passes="\n".join(_pass(radix, span, dtype) for radix, span in zip(factors, spans, strict=True)),
        run_passes="\n    ".join(f"pass{span}();" for span in spans),
        **slots,
    )


FOURIER = Template(
    "fft",
    (fourier_lines,),
    _write,
    operands=Operands.FORMULAS,
    epilogues=Epilogues.FORMULAS,
    results_in_hand=2,
    optional_results=lambda node: node.outputs[1:],
)
