"""Turns a graph's groups into steps over allocations that have no addresses yet.

The `Barrier`s here only mark where one level ends. The real ones are placed after the memory plan.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection, Sequence

from vktrace.compiler.fusion.leads import attach_leads, attach_totals
from vktrace.compiler.fusion.placement import Fusion
from vktrace.compiler.fusion.siblings import gather_siblings
from vktrace.compiler.primitives import overwritten
from vktrace.compiler.program import Barrier, Binding, Region, Step
from vktrace.compiler.remarks import Refusal
from vktrace.compiler.schedule import control_steps
from vktrace.compiler.schedule.allocations import Allocations, Gate
from vktrace.compiler.schedule.dispatches import Kernels, dispatches
from vktrace.compiler.schedule.donation import inherit
from vktrace.compiler.target import Target
from vktrace.core.graph import Graph


class Scheduler:
    def __init__(self, target: Target) -> None:
        self.target, self.allocations = target, Allocations(target)
        self.remarks: list[Refusal] = []
        self.control = control_steps.ControlSteps(self.allocations, self.run, self.remarks)
        self._kernels = Kernels(self.remarks)

    def run(
        self,
        graph: Graph,
        inputs: Sequence[Region],
        owned: Collection[int],
        gate: Gate | None,
        *,
        is_outermost: bool = False,
    ) -> tuple[list[Step], list[Region]]:
        """The graph's steps, and where its outputs end up. It may overwrite the `owned` inputs."""
        donated = [graph.inputs[number] for number in sorted(owned)]
        fusion = Fusion(graph, donated, self.target)
        attach_leads(fusion)
        attach_totals(fusion)
        self.remarks += fusion.remarks
        regions = dict(zip(graph.inputs, inputs, strict=True))
        if is_outermost:  # A loop places its carry itself.
            regions |= {new: regions[old] for new, old in inherit(fusion, donated, graph.outputs).items()}
        region = functools.partial(self.allocations.region, fusion, regions)
        steps: list[Step] = []
        for _, level in itertools.groupby(fusion.groups, key=lambda group: group.level):
            for siblings in gather_siblings(level, self.target.model):
                group = siblings[0]
                for node in (member.node for sibling in siblings for member in sibling.members):
                    regions.update(
                        zip(node.outputs, (region(node.inputs[n]) for n in overwritten(node)), strict=False)
                    )
                anchor = group.anchor
                if anchor and anchor.primitive in control_steps.PRIMITIVES:
                    inner, results = self.control.steps(anchor, list(map(region, anchor.inputs)), gate)
                    regions.update(zip(anchor.outputs, results, strict=True))
                    steps += inner
                elif group.size:
                    launch = self._kernels.launch(fusion, siblings)
                    bindings = tuple(
                        Binding(region(value), reads, writes) for value, reads, writes in launch.uses
                    )
                    steps += dispatches(launch, bindings, fusion, siblings, gate, self.remarks)
            steps.append(Barrier())
        return steps, list(map(region, graph.outputs))
