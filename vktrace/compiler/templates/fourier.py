"""The template for Fourier transforms of lines that fit in shared memory."""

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
        steps = range(1, len(xs) // 2 + 1)
        sums, differences = ([self._let(f"{xs[j]} {sign} {xs[-j]}") for j in steps] for sign in "+-")
        results = [self._let(" + ".join([xs[0], *sums]))] * len(xs)
        for k in steps:
            roots = fourier.unit_roots(k * np.array(steps), len(xs))
            cosines = self._let(f"{xs[0]} + {self._weighted(roots.real, sums)}")
            sines = self._let(f"times_minus_i({self._weighted(-roots.imag, differences)})")
            results[k], results[-k] = self._let(f"{cosines} + {sines}"), self._let(f"{cosines} - {sines}")
        return results


def _pass(radix: int, span: int, dtype: np.dtype, loads: bool, stores: bool, is_across: bool) -> str:
    """It `loads` its points from memory or finds them in shared memory, and likewise `stores` them."""
    butterfly = _Butterfly(dtype)
    results = butterfly.transform([f"x[{r}]" for r in range(radix)])
    lines = [*butterfly.lines, f"points[turn] = Complex[]({', '.join(results)});"]
    return fill(
        "fft/pass.glsl",
        radix=radix,
        span=span,
        butterfly="\n        ".join(lines),
        across=str(is_across).lower(),
        read="from_memory" if loads else "from_shared",
        write="to_memory" if stores else "to_shared",
        after_reading="" if loads or stores else "barrier();",
        after_writing="" if stores else "barrier();",
    )


def _steps(points: int, dtype: np.dtype, loads_across: bool, stores_across: bool, run: int) -> dict[str, Any]:
    """The first pass loads for itself, and the last stores, if `run` neighbours then touch neighbours."""
    passes = fourier.passes(points)
    loads = loads_across or points // passes[0][0] >= run
    stores = stores_across or passes[-1][1] >= run
    texts = []
    for radix, span in passes:
        own_loads, own_stores = loads and span == 1, stores and radix * span == points
        is_across = (own_loads and loads_across) or (own_stores and stores_across)
        texts.append(_pass(radix, span, dtype, own_loads, own_stores, is_across))
    calls = (
        ["load_lines"] * (not loads) + [f"pass{span}" for _, span in passes] + ["store_lines"] * (not stores)
    )
    return {"passes": "\n".join(texts), "steps": "\n    ".join(f"{name}();" for name in calls)}


def _place(shape: Shape) -> Index:
    """Of point `k` of the line `line`."""
    sheets, points, columns = shape
    line = variable("line", sheets * columns)
    return ravel([line // columns, variable("k", points), line % columns], shape)


def _runs_across(offset: Index | None) -> bool:
    return offset is not None and is_contiguous(offset, "line") and not is_contiguous(offset, "k")


def _directions(shader: Shader, node: Node) -> tuple[bool, bool]:
    """Whether neighbours in memory belong to different lines, among the loads and among the stores."""
    source, destination = _place(node.inputs[0].type.shape), _place(node.outputs[0].type.shape)
    survey = Survey(shader.fusion.roots)
    survey.element(node.inputs[0], source)
    orders = [order.substitute({"element": destination}) for order in shader.fusion.orders(shader.group)]
    return (
        _runs_across(survey.largest_read.offset if survey.largest_read else None),
        _runs_across(orders[-1] if orders else destination),
    )


def _slots(shader: Shader, node: Node) -> dict[str, Any]:
    (*parts, roots), (first, second) = node.inputs, node.outputs
    source, destination = _place(parts[0].type.shape), _place(first.type.shape)
    load, root, store = Block(shader), Block(shader), Block(shader)
    load.lines.append(f"return Complex({', '.join(load.element(part, source) for part in parts)});")
    root.lines.append(f"return {root.element(roots, variable('k', roots.type.size))};")
    store.define(second, destination, store.let(scalars.glsl_type(second.type.dtype), "frequency.y"))
    store.finish(destination, "frequency.x")
    return {"load": load.text(), "root": root.text(), "store": store.text()}


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    (sheets, points, columns), dtype = node.inputs[0].type.shape, node.inputs[2].type.dtype
    target, model, all_lines = shader.target, shader.target.model, sheets * columns
    loads_across, stores_across = _directions(shader, node)
    # The parts are apart in memory, and this many of one fill a sector.
    run = 2 * model.sector_bytes // dtype.itemsize
    # Few lines are spread over all cores, but a workgroup that goes across them takes whole sectors.
    wanted = min(model.fourier_points // points, all_lines // target.cores)
    wanted = sizes.round_up(max(wanted, 1), run if loads_across or stores_across else 1)
    most = 1 << fourier.lines_that_fit(points, dtype.itemsize, target).bit_length() - 1
    lines = min(wanted, all_lines, most)
    largest_radix = max(radix for radix, _ in fourier.passes(points))
    threads = sizes.round_up(sizes.ceil_div(lines * points, max(largest_radix, 4)), model.lanes)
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
        **_steps(points, dtype, loads_across, stores_across, run),
        **_slots(shader, node),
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
