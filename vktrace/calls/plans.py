"""What the first call with a signature does: trace the function, choose a device, and compile."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vktrace.calls import recompiles, varying
from vktrace.calls.arguments import Call, Selection
from vktrace.calls.array import DeviceArray, Placed
from vktrace.calls.captures import demanded_devices, with_captures_on
from vktrace.calls.matchers import Matcher
from vktrace.calls.modes import settings
from vktrace.calls.specializations import Specialization, Specializations
from vktrace.compiler.program import Program
from vktrace.core import tracer, tree
from vktrace.core.errors import ArgumentError
from vktrace.core.graph import Graph
from vktrace.core.tensor import host_data, type_of
from vktrace.runtime.device import Device, Executable
from vktrace.runtime.devices import current_device
from vktrace.runtime.reporting import compile_with_effects, lower_with_effects
from vktrace.transforms.effects import has_reports
from vktrace.transforms.host_calls import calls_host

_NO_TRACE = tracer.Traced(Graph((), (), ()), ())


@dataclass(slots=True)
class Plan:
    """Everything that a repeated call needs."""

    specialization: Specialization
    device: Device
    executable: Executable
    results: tuple[Placed, ...]
    result_structure: tree.Structure
    donated: tuple[int, ...]
    # Arguments that are on another device, and get here by way of the host.
    strays: tuple[int, ...]
    # It overwrites donated arguments, and meanwhile calls Python, which may look at them or raise.
    donates_early: bool
    look_ups: int = 0
    matcher: Matcher | None = None

    @property
    def last_use(self) -> int:
        return self.specialization.last_use


class Planner:
    """Makes the plans of one jitted function. Its options are those of `jit`."""

    def __init__(
        self,
        function: Callable[..., Any],
        donated: Selection,
        device: Device | None,
        tune: bool,
        varying_axes: Any,
    ) -> None:
        self.donated, self.device, self.tune, self.varying_axes = donated, device, tune, varying_axes
        self.specializations = Specializations(function)
        self._function, self._buckets = function, varying.Buckets()

    def plan(self, call: Call, leaves: Sequence[Any], placed: Sequence[Placed | None]) -> Plan:
        """Trace and compile, where no earlier call has."""
        for leaf in leaves:
            if isinstance(leaf, DeviceArray):
                leaf.live_storage()
        places = [place for place in placed if place is not None]
        specialization = self.specializations.for_call(call)
        graph, captured = specialization.traced
        if captured:
            raise captured[0].leaked()
        device, committed = self._choose_device(places, graph)
        donated, wrap = call.leaves_in(self.donated), settings.mode.wrap
        choice = self._choose_graph(call, specialization)
        # A check reads the arguments after the call.
        overwritten = frozenset() if wrap else choice.overwritten(donated)
        executable = choice.executables.get((device, overwritten, self.tune))
        complete = varying.Completion(device, choice.bucket, choice.numbers) if choice.bucket else None
        if executable is None:
            executable = self._compile(device, choice.graph, overwritten, leaves, complete)
            choice.executables[device, overwritten, self.tune] = executable
            recompiles.note_compile(self._function, call, choice.refusal)
        if complete:
            executable = varying.AtLengths(executable, complete)
            self.specializations.forget(specialization)
            specialization = Specialization(_NO_TRACE, specialization.result_structure)
        if wrap:
            executable = wrap(executable, device, graph, recompiles.code_of(self._function) is None)
        return Plan(
            specialization,
            device,
            executable,
            tuple(Placed(type, device, committed) for type in graph.output_types),
            specialization.result_structure,
            tuple(number for number in donated if places[number].device is not None),
            tuple(number for number, place in enumerate(places) if place.device not in (None, device)),
            bool(overwritten) and calls_host(graph) and not has_reports(graph),
        )

    def lower(self, call: Call) -> Program:
        """The program that a plan would run. It needs no data."""
        leaves = call.flatten()[0]
        choice = self._choose_graph(call, self.specializations.for_call(call))
        graph = choice.graph
        places = [x.placed for x in leaves if isinstance(x, DeviceArray) and x.placed]
        device, _ = self._choose_device(places, graph)
        program = lower_with_effects(device, graph, choice.overwritten(call.leaves_in(self.donated)))
        if choice.refusal is None:
            return program
        remark = f"It is compiled for this exact shape, because {choice.refusal}."
        return replace(program, remarks=(remark, *program.remarks))

    def clear(self) -> None:
        self._buckets.clear()
        self.specializations.clear()

    def _compile(
        self,
        device: Device,
        graph: Graph,
        overwritten: frozenset[int],
        leaves: Sequence[Any],
        complete: varying.Completion | None,
    ) -> Executable:
        graph = with_captures_on(device, graph)
        if not self.tune or graph.has_effects or calls_host(graph):
            return compile_with_effects(device, graph, overwritten)
        data = data_on(device, leaves)
        return device.compile_tuned(graph, overwritten, complete(data) if complete else data)

    def _choose_graph(self, call: Call, specialization: Specialization) -> varying.Choice:
        """A padded graph, if other lengths can share it. Debugging would find NaN in its padding."""
        graph = specialization.traced.graph
        if self.varying_axes is None or settings.mode.wrap:
            return varying.Choice(graph, specialization.executables)
        if self.varying_axes is varying.WHATEVER_CHANGES:
            choice = self._buckets.choose(None, graph, lambda: None)
        else:
            axes = varying.axes_of_leaves(self._function, self.varying_axes, call)

            def neighbour() -> Graph | None:
                try:
                    return self.specializations.for_call(varying.lengthened(call, axes)).traced.graph
                except Exception:  # The function need not take a length that nobody has passed.
                    return None

            choice = self._buckets.choose(varying.fixed_part(call, axes), graph, neighbour)
        return choice if choice.numbers else choice._replace(executables=specialization.executables)

    def _choose_device(self, places: Sequence[Placed], graph: Graph) -> tuple[Device, bool]:
        chosen = {self.device, *demanded_devices(graph), *(p.device for p in places if p.committed)}
        devices = [device for device in chosen if device is not None]
        if len(devices) > 1:
            raise ArgumentError(
                f"One call cannot mix devices, but this one has {' and '.join(sorted(map(repr, devices)))}.",
                "move the arrays to one device with `vktrace.device_put(x, device)`, outside any "
                "traced function: `jit`, `grad` and `vmap` run all of a function on one device.",
            )
        return (devices[0], True) if devices else (current_device(), False)


def data_on(device: Device, leaves: Sequence[Any]) -> list[Any]:
    """The leaves as arguments for an executable, the slow and simple way."""
    return [
        leaf.storage
        if isinstance(leaf, DeviceArray) and leaf.device is device
        else host_data(leaf, type_of(leaf))
        for leaf in leaves
    ]
