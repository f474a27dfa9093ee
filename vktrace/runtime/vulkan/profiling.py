"""Times each dispatch of a program with the device's own clock."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from vktrace.compiler.program import Barrier, Dispatch, Program, Repeat, Step, While
from vktrace.core.errors import UnsupportedError
from vktrace.runtime.vulkan.api import ffi, lib, vk
from vktrace.runtime.vulkan.commands import Commands
from vktrace.runtime.vulkan.stream import Stream


class Timer:
    """Record `steps` through `emit`; then `reset`, replay and `read`. Needs the context's lock."""

    def __init__(self, stream: Stream, program: Program, emit: Callable[[Commands, Dispatch], None]) -> None:
        context = stream.context
        context.require_working()
        if not context.adapter.timestamp_bits:
            raise UnsupportedError(f"{context.adapter.name} has no clock to time kernels with.")
        self._stream, self._emit = stream, emit
        self._runs = np.array(list(_ever_runs(program.steps, True)))
        running = [dispatch for dispatch, runs in zip(program.dispatches, self._runs, strict=True) if runs]
        self.steps = [step for dispatch in running for step in (dispatch, Barrier())]
        self._emitted = 0
        self._count = 2 * len(running)
        self._queries = context.create(
            "QueryPool", queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=max(self._count, 1)
        )

    def __enter__(self) -> "Timer":
        return self

    def __exit__(self, *exception: object) -> None:
        context, queries = self._stream.context, self._queries
        context.retire(lambda: context.destroy(queries))

    def emit(self, commands: Commands, dispatch: Dispatch) -> None:
        commands.timestamp(self._queries, self._emitted)
        self._emit(commands, dispatch)
        commands.timestamp(self._queries, self._emitted + 1)
        self._emitted += 2

    def reset(self) -> None:
        commands = self._stream.begin_transfer()
        lib.vkCmdResetQueryPool(commands.handle, self._queries, 0, self._count)
        self._stream.submit_transfer(commands)

    def read(self) -> np.ndarray:
        """Seconds for each of the program's dispatches."""
        self._stream.drain()
        context, ticks = self._stream.context, np.zeros(self._count, np.uint64)
        if self._count:
            flags = vk.VK_QUERY_RESULT_64_BIT | vk.VK_QUERY_RESULT_WAIT_BIT
            result = lib.vkGetQueryPoolResults(
                context.device, self._queries, 0, self._count, ticks.nbytes, ffi.from_buffer(ticks), 8, flags
            )
            context.check(result, "read timestamps")
        # The clock may wrap round.
        elapsed = (ticks[1::2] - ticks[::2]) & np.uint64((1 << context.adapter.timestamp_bits) - 1)
        seconds = np.zeros(self._runs.size)
        seconds[self._runs] = elapsed * (context.adapter.limits.timestampPeriod * 1e-9)
        return seconds


def _ever_runs(steps: Sequence[Step], reached: bool) -> Iterator[bool]:
    """False for each dispatch in a loop of no runs, whose arrays may be empty."""
    for step in steps:
        if isinstance(step, Dispatch):
            yield reached
        elif isinstance(step, Repeat):
            yield from _ever_runs(step.body, reached and step.count > 0)
        elif isinstance(step, While):
            yield from _ever_runs(step.body, reached)
