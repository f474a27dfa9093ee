"""The kernel that opens and shuts gates."""

import itertools
from typing import Any

from vktrace.compiler.codegen.library import template_text
from vktrace.compiler.codegen.shader import assemble
from vktrace.compiler.program import Binding, Dispatch, Kernel, Region
from vktrace.compiler.schedule.allocations import Gate
from vktrace.compiler.target import Target


def switch(gate: Gate, selector: Region, wanted: int, outer: Gate | None, target: Target) -> Dispatch:
    """Opens the gate if the int32 `selector` is `wanted` and the outer gate is open. It always runs."""
    words = [1, *itertools.chain(*gate.grids)]
    bindings = [Binding(gate.flag._replace(size=gate.size), False, True), Binding(selector, True, False)]
    bindings += [Binding(outer.flag, True, False)] if outer else []
    slots: dict[str, Any] = {
        "wanted": wanted,
        "is_nested": int(bool(outer)),
        "words": ", ".join(f"{n}u" for n in words),
    }
    kernel = Kernel("gate", assemble(template_text("gate"), target, len(bindings), **slots))
    return Dispatch(kernel, (1, 1, 1), tuple(bindings))
