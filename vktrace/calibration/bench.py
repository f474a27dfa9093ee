"""Compiles, checks and times small programs on a device."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from vktrace.calls.jit import make_graph
from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.pipeline import compile_graph
from vktrace.compiler.program import Barrier, Program, Repeat
from vktrace.compiler.target import Target
from vktrace.core import reference
from vktrace.core.errors import VktraceError
from vktrace.core.graph import Graph
from vktrace.core.types import ArrayType
from vktrace.runtime.device import Buffer, Executable

if TYPE_CHECKING:
    from vktrace.runtime.vulkan.device import VulkanDevice

# A run is repeated for this long, against which the time to submit it is small.
BATCH_SECONDS = 1.2e-3
MAX_REPEATS = 400
# An idle GPU takes a quarter of a second to raise its clock.
LEAST_SECONDS = 0.4
PASSES = 4
# No more workgroups are tried once a run takes this long, and none is started that could take a second.
LONG_SECONDS = 0.02
UNSAFE_SECONDS = 1.0
# A prime, so that the numbers repeat in step with no tile.
_DISTINCT_NUMBERS = 262_147


@dataclass(frozen=True, eq=False)
class Case:
    """A function whose results, and whose `batched` arguments, have independent examples along axis 0."""

    name: str
    function: Callable[..., Any]
    batched: tuple[ArrayType, ...]
    shared: tuple[ArrayType, ...] = ()
    # The error that is allowed, as a share of the largest result, and how many examples are checked.
    tolerance: float = 1e-4
    checked: int = 16


class Trial(NamedTuple):
    case: Case
    target: Target
    label: str = ""
    # If given, only the last dispatch is timed, with each of these rising numbers of workgroups.
    groups: tuple[int, ...] = ()


class Outcome(NamedTuple):
    # Microseconds with the barrier after it. The larger of a trial's `groups` may be left out.
    times: tuple[float, ...] = ()
    # Why it has no times.
    fault: str = ""
    spills: int = 0


WRONG = "wrong result"


class _Data(NamedTuple):
    arguments: list[Buffer]
    examples: np.ndarray
    expected: list[np.ndarray]


def unsplit(model: DeviceModel) -> DeviceModel:
    """With no limit to a submission. The bench keeps its work short by timing it."""
    return replace(model, submission_flops_per_core=1e15, submission_bytes_per_core=1e15)


class Bench:
    """`say` is given a line for every measurement."""

    def __init__(self, device: VulkanDevice, say: Callable[[str], None] = lambda line: None) -> None:
        self._hardware, self.say = device, say
        self._device = device.sibling(
            device.target_for(unsplit(device.family)), guard=False, calibration="off"
        )
        self.subgroup_sizes = device.adapter.subgroup_sizes if device.target.subgroup_size else ()
        self.reported_cores = device.adapter.cores
        # What the user should hear of.
        self.remarks: list[str] = []
        self._graphs: dict[Case, Graph] = {}
        self._data: dict[Case, _Data] = {}

    def close(self) -> None:
        self._device.close()

    def target_for(self, model: DeviceModel) -> Target:
        return self._hardware.target_for(model)

    def lower(self, trial: Trial) -> Program:
        if (case := trial.case) not in self._graphs:
            self._graphs[case] = make_graph(case.function)(*case.batched, *case.shared)
        return compile_graph(self._graphs[case], trial.target)

    def run(self, trials: Sequence[Trial]) -> list[Outcome]:
        """Trials are timed in turns, so that they compare. Those with the same program share an outcome."""
        programs = [self.lower(trial) for trial in trials]
        keys = [(t.case, t.groups, program.dispatches) for t, program in zip(trials, programs, strict=True)]
        distinct = dict(zip(keys, zip(trials, programs, strict=True), strict=True))
        found = dict(zip(distinct, self._measure(list(distinct.values())), strict=True))
        for trial, key in zip(trials, keys, strict=True):
            name, (times, fault, spills) = f"{trial.case.name} {trial.label}".strip(), found[key]
            figures = fault or " ".join(f"{time:.4g}" for time in times)
            self.say(f"{name}: {figures}" + f", {spills} spills" * bool(spills))
            if fault == WRONG:
                self.remarks.append(f"The driver gave a wrong result for {name}, so that is not used.")
        return [found[key] for key in keys]

    def _measure(self, jobs: list[tuple[Trial, Program]]) -> list[Outcome]:
        self._data = {trial.case: self._data[trial.case] for trial, _ in jobs if trial.case in self._data}
        built = self._build([program for _, program in jobs])
        outcomes, timers = [], []
        for (trial, program), pipelines in zip(jobs, built, strict=True):
            own: list[_Timer] = []
            if isinstance(pipelines, str):
                fault, spills = pipelines, 0
            else:
                fault, own = self._prepare(trial, program)
                spills = sum(pipeline.spills for pipeline in pipelines)
            outcomes.append(Outcome((), fault, spills))
            timers.append(own)
        _take_turns([timer for own in timers for timer in own])
        return [
            outcome._replace(times=tuple(timer.seconds * 1e6 for timer in own))
            for outcome, own in zip(outcomes, timers, strict=True)
        ]

    def _build(self, programs: list[Program]) -> list[list[Any] | str]:
        """Each program's pipelines, or the driver's reason for refusing it. All compile side by side."""
        kernels = [{dispatch.kernel for dispatch in program.dispatches} for program in programs]
        try:
            built = self._device.build(set().union(*kernels))
        except VktraceError as error:
            if len(programs) == 1:
                return [str(error.args[0]).partition("\n")[0]]
            return [self._build([program])[0] for program in programs]
        return [[built[kernel] for kernel in own] for own in kernels]

    def _prepare(self, trial: Trial, program: Program) -> tuple[str, list[_Timer]]:
        """A fault, or else the timers. Few workgroups come first, and tell whether all would be safe."""
        data = self._data[trial.case] = self._data.get(trial.case) or self._make_data(trial.case)
        timers: list[_Timer] = []
        for groups in trial.groups or (None,):
            timers.append(_Timer(self._device, program, groups, data.arguments))
            if timers[-1].seconds > LONG_SECONDS:
                break
        if trial.groups:
            share = trial.groups[len(timers) - 1] / math.prod(program.dispatches[-1].groups)
            if timers[-1].seconds > share * UNSAFE_SECONDS:
                return "too slow", []
        outputs, types = self._device.load(program)(data.arguments), self._graphs[trial.case].output_types
        for buffer, type, expected in zip(outputs, types, data.expected, strict=True):
            got = buffer.read(type.shape, type.dtype)[data.examples].astype(np.float64)
            if not np.all(abs(got - expected) <= trial.case.tolerance * abs(expected).max()):
                return WRONG, []
        return "", timers

    def _make_data(self, case: Case) -> _Data:
        generator, count = np.random.default_rng(0), case.batched[0].shape[0]
        hosts = [
            np.resize(generator.standard_normal(_DISTINCT_NUMBERS).astype(type.dtype), type.shape)
            for type in (*case.batched, *case.shared)
        ]
        # An odd stride meets every place within a tile. The last example is where a ragged edge lies.
        examples = np.unique((count - 1 - np.arange(case.checked) * (count // case.checked | 1)) % count)
        few = [x[examples] if number < len(case.batched) else x for number, x in enumerate(hosts)]
        expected = reference.evaluate(make_graph(case.function)(*few), few)
        arguments: list[Buffer] = [self._device.upload(host) for host in hosts]
        return _Data(arguments, examples, [np.asarray(x).astype(np.float64) for x in expected])


class _Timer:
    """Times one run as the difference between many and one, which leaves out the host's share."""

    def __init__(
        self, device: VulkanDevice, program: Program, groups: int | None, arguments: list[Buffer]
    ) -> None:
        before, body = (), program.steps
        if groups is not None:
            last = program.dispatches[-1]
            before, body = body[: body.index(last)], (replace(last, groups=(groups, 1, 1)),)  # type: ignore[assignment]

        def repeated(count: int) -> Executable:
            return device.load(replace(program, steps=(*before, Repeat(count, (*body, Barrier())))))

        self._arguments, self._once = arguments, repeated(1)
        self._time(self._once)  # This one takes memory from the driver.
        self._one, self._count = self._time(self._once), 1
        wanted = 2 if self._one > BATCH_SECONDS else 4
        while wanted > 1.5 * self._count:
            self._count, self._often = wanted, repeated(wanted)
            self._many = self._time(self._often)
            if self._many < LONG_SECONDS:  # One disturbed run must not end the growth.
                self._many = min(self._many, self._time(self._often))
            wanted = min(math.ceil(BATCH_SECONDS / self.seconds), 16 * self._count, MAX_REPEATS)

    def _time(self, executable: Executable) -> float:
        start = time.perf_counter()
        executable(self._arguments)[0].wait()
        return time.perf_counter() - start

    def sample(self) -> None:
        """Whatever disturbs a run makes it longer, so the shortest counts."""
        self._many = min(self._many, self._time(self._often))
        self._one = min(self._one, self._time(self._once))

    @property
    def seconds(self) -> float:
        # Until the samples settle, the single run may even seem the longer.
        return max((self._many - self._one) / (self._count - 1), self._many / self._count / 8)


def _take_turns(timers: list[_Timer]) -> None:
    passes, end = 0, time.perf_counter() + LEAST_SECONDS
    while timers and (passes < PASSES or time.perf_counter() < end):
        for timer in timers:
            if passes < PASSES // 2 or timer.seconds < LONG_SECONDS / 4 or time.perf_counter() < end:
                timer.sample()
        passes += 1
