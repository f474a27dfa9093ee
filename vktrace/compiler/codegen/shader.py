"""Assembles a complete shader from a template, and says how to launch it."""

import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.compiler.codegen.library import (
    USES_FLOAT64,
    definitions_for,
    float64_definitions_for,
    read_kernel_file,
    template_text,
)
from vktrace.compiler.codegen.scalars import extensions_for, glsl_type, with_minus_infinity_hidden
from vktrace.compiler.fusion.groups import Group
from vktrace.compiler.fusion.placement import Fusion
from vktrace.compiler.index import Index
from vktrace.compiler.program import Kernel
from vktrace.compiler.sizes import ceil_div
from vktrace.compiler.target import Target
from vktrace.compiler.template import Choice, Shared, bytes_of
from vktrace.core.graph import Value

_USES_FLOAT16 = re.compile(r"np_\w+_f16|float16_t")


class Use(NamedTuple):
    value: Value
    reads: bool
    writes: bool


class Launch(NamedTuple):
    """A dispatch whose buffers are still values of the graph."""

    kernel: Kernel
    groups: tuple[int, int, int]
    uses: tuple[Use, ...]
    flops: int
    # Its problem and its plan, if `tune=True` may choose another.
    choice: tuple[Any, Any] | None = None
    effort: int = 0
    # Why its workgroups must all be in one dispatch, if they must.
    why_not_split: str | None = None


def fill(file: str, **slots: Any) -> str:
    return string.Template(read_kernel_file(file)).substitute(slots)


def assemble(text: str, target: Target, buffer_count: int, **slots: Any) -> str:
    """A template's text with its slots filled in, and the extensions, buffers and functions that it needs."""
    marker = "//preamble//"
    body = string.Template(text).substitute(slots, preamble=marker)
    body = with_minus_infinity_hidden(body) if target.overlooks_minus_infinity else body
    parts = extensions_for(body, target)
    if target.through_metal:
        parts.append(read_kernel_file("common/through_metal.glsl"))
    # Asking for that is what switches Metal's fast math off.
    if target.preserves_nan or target.through_metal:
        parts.append(read_kernel_file("common/preserve_nan.glsl"))
        if target.preserves_nan_in_float64 and USES_FLOAT64.search(body):
            parts.append(read_kernel_file("common/preserve_nan_in_float64.glsl"))
    if target.rounds_float16 and _USES_FLOAT16.search(body):
        parts.append(read_kernel_file("common/round_float16.glsl"))
    parts += [read_kernel_file("common/prelude.glsl"), read_kernel_file("common/buffers.glsl")]
    parts += [f"uvec2 buffer{number} = ADDRESS({number});" for number in range(buffer_count)]
    maths = definitions_for(body, target.fuses_multiply_add and target.preserves_nan)
    if not target.preserves_nan and "fma(" in maths:
        maths = f"{read_kernel_file('common/exact_fma.glsl')}\n{maths}#undef fma\n"
    return body.replace(marker, "\n".join([*parts, "", maths + float64_definitions_for(body)]), 1)


def grid(count: int, target: Target) -> tuple[int, int, int]:
    """At least `count` workgroups, folded into a second dimension if the first is too short."""
    height = ceil_div(count, target.max_groups_x)
    return ceil_div(count, height), height, 1


def shared_array(name: str, dtype: np.dtype, *shape: int) -> Shared:
    """An array of numbers as kernels compute with them, which is in 32 bits or more."""
    return Shared(name, glsl_type(dtype), max(dtype.itemsize, 4), shape)


class HeldArray(NamedTuple):
    """A root in shared memory."""

    name: str
    length: int

    def at(self, index: Index) -> str:
        return f"{self.name}[{index}]"


class Shader:
    """Collects the buffers that the blocks of one kernel touch. Only maps have several groups."""

    def __init__(self, fusion: Fusion, groups: Sequence[Group], choice: Choice) -> None:
        self.fusion, self.groups, self.choice, self.target = fusion, groups, choice, fusion.target
        self.computed = {
            value for group in groups for member in group.members for value in member.node.outputs
        }
        # Each input that is overwritten as it is read, and its replacement, have the input's binding.
        self.in_place = {
            x: old for group in groups for new, old in group.replaces.items() for x in (new, old)
        }
        self._uses: dict[Value, Use] = {}
        self._names: dict[Value, str] = {}
        led = [value for group in groups for lead in group.leads for value in fusion.results(lead)]
        self.in_shared = {value: HeldArray(f"led{n}", value.type.size) for n, value in enumerate(led)}

    @property
    def group(self) -> Group:
        return self.groups[0]

    def view(self, groups: Sequence[Group]) -> "Shader":
        """The same kernel, as the code for only these groups sees it."""
        view = Shader(self.fusion, groups, self.choice)
        view._uses, view._names, view.in_shared = self._uses, self._names, self.in_shared
        return view

    def buffer(self, root: Value, writes: bool = False, reads: bool | None = None) -> str:
        """The GLSL name of a root's address."""
        if root in self.in_place:
            root, reads, writes = self.in_place[root], True, True
        self._uses[root] = Use(root, not writes if reads is None else reads, writes)
        return self._names.setdefault(root, f"buffer{len(self._names)}")

    def held_arrays(self) -> list[Shared]:
        """The roots that stay in shared memory."""
        return [shared_array(x.name, root.type.dtype, x.length) for root, x in self.in_shared.items()]

    def launch(
        self,
        count: int,
        *,
        flops: int = 0,
        subgroups: bool = False,
        shared: Sequence[Shared] | None = None,
        **slots: Any,
    ) -> Launch:
        """`count` workgroups of the template. With `subgroups`, it relies on the target's subgroup size.

        `shared` replaces the template's arrays, where those depend on the work that was fused.
        """
        template, problem, plan, *_ = self.choice
        arrays = template.shared(problem, plan, self.target) if shared is None else shared
        assert bytes_of(arrays) <= self.target.shared_bytes
        text = template.glsl or template_text(template.name)
        source = assemble(text, self.target, len(self._uses), shared="\n".join(map(str, arrays)), **slots)
        kernel = Kernel(template.name, source, self.target.subgroup_size if subgroups else None)
        tuned = (problem, plan) if template.is_tuned else None
        return Launch(kernel, grid(count, self.target), tuple(self._uses.values()), flops, tuned)

    def vector_width(self, group: Group) -> int:
        """How many elements of the widest large array fill 16 bytes, but no more than 8."""
        large = [value for value in group.buffers if 4 * value.type.size > group.size]
        in_memory = [value for value in large if value in self.fusion.stored]
        return min(8, 16 // max((value.type.dtype.itemsize for value in in_memory), default=4))
