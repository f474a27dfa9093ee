"""Records a program's steps into command buffers, once, and replays them.

A command buffer cannot loop, so a long loop becomes a chunk of its runs that is submitted many times.
"""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from vktrace.compiler.program import Barrier, Dispatch, HostCall, Region, Repeat, Space, Step, While, walk
from vktrace.compiler.schedule.splitting import load_of
from vktrace.runtime.vulkan.blocks import align
from vktrace.runtime.vulkan.commands import (
    EVERYTHING,
    GATED_KERNELS,
    KERNELS,
    OVERLAPPING,
    Commands,
    Place,
)
from vktrace.runtime.vulkan.memory import Memory, VulkanBuffer
from vktrace.runtime.vulkan.replay import Loop, Plan, Replay, Run, Skippable, Until

# Loops are unrolled to at most this many dispatches and barriers.
CHUNK_STEPS = 1024
# Runs past the end of a `While` are wasted, so it starts with few and then doubles them.
_WHILE_CHUNK_STEPS = 48
_WHILE_MAX_CHUNKS = 8
# A longer body with calls in it runs ahead by one part in so many of its runs so far.
_WHILE_PATIENCE = 8

# Records a dispatch, or what stands in the place of a gated call to Python.
Emit = Callable[[Commands, Any], None]


class Recording:
    """Its command buffers are freed once nothing holds it and their work has finished.

    Construction and `replay` need the context's lock.
    """

    def __init__(
        self,
        memory: Memory,
        steps: Sequence[Step],
        control: VulkanBuffer | None,
        emit: Emit,
    ) -> None:
        self._memory = memory
        owned: list[Commands] = []
        weakref.finalize(self, memory.stream.context.retire, functools.partial(_free, owned)).atexit = False
        self.plan = _Recorder(memory, steps, control, emit, owned).plan
        # Most programs are a single command buffer, which needs no walk over the plan.
        runs = [item.command_buffer for item in self.plan if isinstance(item, Run)]
        self._only = runs if len(runs) == len(self.plan) == 1 else None

    def replay(self, table: bytes, mirror: bool) -> int:
        """Submit the whole program, and return the serial of its last submission."""
        if self._only:
            return self._memory.stream.submit(self._only, table, mirror)
        replay = Replay(self._memory.stream, table)
        replay.run(self.plan)
        return replay.flush(mirror)


def _free(owned: list[Commands]) -> None:
    for commands in owned:
        commands.free()


class _Recorder:
    def __init__(
        self,
        memory: Memory,
        steps: Sequence[Step],
        control: VulkanBuffer | None,
        emit: Emit,
        owned: list[Commands],
    ) -> None:
        self._memory, self._control, self._emit, self._owned = memory, control, emit, owned
        self._target = memory.device.target
        is_indirect = any(isinstance(x, Dispatch) and x.gate and not x.tests_gate for x in walk(steps))
        self._after_switch = GATED_KERNELS if is_indirect else KERNELS
        # Whether a gate has been switched since the last barrier, which must then cover indirect dispatches.
        self._has_switched = False
        self._open: Commands | None = None
        self._load = 0.0
        self.plan: Plan = []
        if control is not None:
            commands = self._commands()
            commands.barrier(EVERYTHING)
            # A loop in a branch that is not taken never writes its flag, which must then read as zero.
            commands.fill(memory.place(control), align(control.size, 4), 0)
            commands.barrier(EVERYTHING)
        self._add(steps)
        self._close()

    def _commands(self) -> Commands:
        if self._open is None:
            context = self._memory.stream.context
            self._owned.append(Commands(context))
            self._open = self._owned[-1].begin(OVERLAPPING)
            context.counters.recordings += 1
        return self._open

    def _close(self) -> None:
        if self._open is not None:
            self.plan.append(Run(self._open.end(), self._load))
            self._open, self._load = None, 0.0

    def _add(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if isinstance(step, Dispatch):
                load = load_of(step, self._target) + 1 / self._target.model.submission_dispatches
                if self._load and self._load + load > 1:
                    self._close()
                self._emit(self._commands(), step)
                self._load += load
                self._has_switched |= any(x.writes and x.region.space is Space.CONTROL for x in step.bindings)
            elif isinstance(step, Barrier):
                self._commands().barrier(self._after_switch if self._has_switched else KERNELS)
                self._has_switched = False
            elif isinstance(step, HostCall):
                self._add_call(step)
            elif isinstance(step, Repeat):
                self._add_repeat(step)
            elif step.is_once:
                body = self._subplan(step.body)
                self.plan.append(Skippable(self._place(step.flag), body))
            else:
                self._add_while(step)

    def _add_call(self, call: HostCall) -> None:
        """A command buffer ends here, so that the host can go on from this point."""
        if call.gate:
            self._emit(self._commands(), call)
            self._has_switched = True
        self._close()
        self.plan.append(call)

    def _add_repeat(self, loop: Repeat) -> None:
        length = _unrolled_length(loop.body)
        if loop.count == 0 or length == 0:
            return
        runs = max(1, int(CHUNK_STEPS / length))
        chunks, rest = divmod(loop.count, runs) if loop.count > runs else (0, loop.count)
        if chunks:
            body = self._subplan(loop.body * runs)
            self.plan.append(Loop(chunks, body))
        self._add(loop.body * rest)

    def _add_while(self, loop: While) -> None:
        length = max(_unrolled_length(loop.body), 1)
        body = self._subplan(loop.body * max(1, int(_WHILE_CHUNK_STEPS / length)))
        if length <= _WHILE_CHUNK_STEPS:
            pace = _WHILE_MAX_CHUNKS, 1
        elif length < math.inf and any(isinstance(step, HostCall) for step in walk(loop.body)):
            pace = _WHILE_MAX_CHUNKS, _WHILE_PATIENCE
        else:
            pace = 1, 1
        self.plan.append(Until(self._place(loop.flag), body, *pace))

    def _subplan(self, steps: Sequence[Step]) -> Plan:
        self._close()
        outer, self.plan = self.plan, []
        self._add(steps)
        self._close()
        inner, self.plan = self.plan, outer
        return inner

    def _place(self, region: Region) -> Place:
        assert self._control is not None
        return self._memory.place(self._control, region.offset)


def _unrolled_length(steps: Sequence[Step]) -> float:
    length = 0.0
    for step in steps:
        if isinstance(step, While):
            return math.inf
        if not isinstance(step, Repeat):
            length += 1
        elif step.count:
            length += step.count * _unrolled_length(step.body)
    return length
