"""From groups to the kernel that computes them, and from a kernel to a dispatch."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import vktrace.compiler.templates  # noqa: F401
from vktrace.compiler.codegen.cache_key import cache_key
from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.fusion.groups import Group
from vktrace.compiler.fusion.placement import Fusion
from vktrace.compiler.program import Binding, Dispatch
from vktrace.compiler.remarks import Refusal
from vktrace.compiler.schedule.allocations import Gate
from vktrace.compiler.schedule.splitting import groups_in_a_piece, in_pieces
from vktrace.compiler.template import choices_for
from vktrace.core.dtypes import FLOAT64
from vktrace.core.errors import UnsupportedError
from vktrace.core.graph import Value


class _Written(NamedTuple):
    launch: Launch
    # The values that it was written for, and the better templates that declined, with their reasons.
    values: list[Value]
    declined: dict[str, str]


class Kernels:
    """Writes each distinct kernel of a program once."""

    def __init__(self, remarks: list[Refusal]) -> None:
        self._remarks = remarks
        self._written: dict[Hashable, _Written] = {}

    def launch(self, fusion: Fusion, groups: Sequence[Group]) -> Launch:
        key, values = cache_key(fusion, groups)
        if key not in self._written:
            self._written[key] = _write(fusion, groups, values)
        launch, originals, declined = self._written[key]
        for name, reason in declined.items():
            self._remarks.append(Refusal(groups[0].head, f"does not use {name}", reason))
        counterpart = dict(zip(originals, values, strict=True))
        return launch._replace(uses=tuple(use._replace(value=counterpart[use.value]) for use in launch.uses))


def _write(fusion: Fusion, groups: Sequence[Group], values: list[Value]) -> _Written:
    node, declined = groups[0].head, dict[str, str]()
    for choice in choices_for(node, fusion.target, fusion.orders(groups[0])):
        written = choice.obstacle or choice.template.write(Shader(fusion, groups, choice), node, choice.plan)
        if isinstance(written, Launch):
            declined.pop(choice.template.name, None)  # Only another of its plans did.
            return _Written(written, values, declined)
        declined[choice.template.name] = written
    reasons = "".join(f" {name} declines, because {reason}." for name, reason in declined.items())
    raise UnsupportedError(
        f"{node.primitive} has no kernel for Vulkan.{reasons}", "give the primitive an `expand` rule."
    )


def dispatches(
    launch: Launch,
    bindings: tuple[Binding, ...],
    fusion: Fusion,
    groups: Sequence[Group],
    gate: Gate | None,
    remarks: list[Refusal],
) -> list[Dispatch]:
    """One dispatch, or several if it could meet the watchdog."""
    lines = tuple(
        dict.fromkeys(
            member.node.source for group in groups for member in group.members if member.node.source
        )
    )
    whole = Dispatch(
        launch.kernel,
        launch.groups,
        bindings,
        flops=launch.flops,
        bytes_moved=sum(binding.region.size for binding in bindings),
        lines=lines,
        choice=launch.choice,
        operations=tuple(itertools.chain(*map(fusion.operations, groups))),
        effort=_effort(launch, fusion, groups),
    )
    pieces = [whole]
    if length := groups_in_a_piece(whole, fusion.target):
        if launch.why_not_split:
            remarks.append(Refusal(groups[0].head, "may meet the watchdog", launch.why_not_split))
        else:
            pieces = in_pieces(whole, length)
    return [replace(piece, gate=gate.counts(piece.groups)) for piece in pieces] if gate else pieces


def _effort(launch: Launch, fusion: Fusion, groups: Sequence[Group]) -> int:
    """The template's own work, and that of the formulas that were fused into it."""
    nodes = [member.node for group in groups for member in group.members]
    effort = launch.flops + sum(fusion.accesses[node].effort for node in nodes if node in fusion.accesses)
    if any(value.type.dtype == FLOAT64 for node in nodes for value in (*node.inputs, *node.outputs)):
        effort *= fusion.target.model.float64_slowdown
    return max(effort, launch.effort)
