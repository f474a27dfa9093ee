"""Submits a plan past the places where it may call Python, and finds out afterwards where it stopped.

A call behind a gate would cost a round trip to ask about. Instead, stop.comp stands in its place, and turns
all later work into nothing if the gate is open. That work is then submitted again, after the call.
"""

import struct
from collections import deque
from collections.abc import Callable, Generator, Iterator

from vktrace.compiler.program import HostCall
from vktrace.runtime.vulkan.commands import Place
from vktrace.runtime.vulkan.replay import Loop, Plan, Replay, Run, Skippable, Until

# How many gated calls are passed between looks: at the start, and at most.
FIRST_LOOKAHEAD = 32
MAX_LOOKAHEAD = 512
# How many gated calls were reached, and whether the last of them stopped the program. See stop.comp.
_STATE = struct.Struct("2I")


class _Forecast:
    """Guesses when the program stops next. A late look wastes work, and an early one a round trip."""

    def __init__(self) -> None:
        # Gated calls that the program has reached since it last called Python.
        self.reached = 0
        self._last: object = None
        # For each function, how long after it the next call came.
        self._gaps: dict[object, int] = {None: FIRST_LOOKAHEAD}

    @property
    def lookahead(self) -> int:
        remaining = self._gaps.get(self._last, 1) - self.reached
        return min(remaining if remaining > 0 else max(self.reached, 1), MAX_LOOKAHEAD)

    def note(self, call: HostCall) -> None:
        # A call with no gate is never passed, so it says nothing about how far to look.
        self._gaps[self._last] = self.reached if call.gate else MAX_LOOKAHEAD
        self._last, self.reached = call.function, 0


class Lookahead:
    """One run of a plan. It needs the context's lock, except while it waits at a call that it has yielded.

    Whoever answers a call must open the gates again and zero the `state`. `begin` then starts a new replay.
    """

    def __init__(self, begin: Callable[[], Replay], state: Place | None) -> None:
        self._begin, self._state = begin, state
        self.replay = begin()
        # What comes next and is not known to have run, and how many gated calls are among that.
        self._waiting: deque[Run | HostCall] = deque()
        self._gated = 0
        self._forecast = _Forecast()

    def run(self, plan: Plan) -> Iterator[HostCall]:
        """Yield each call that the program makes. What follows the last one is left pending in `replay`."""
        yield from self._add(plan)
        yield from self._catch_up()

    def _add(self, plan: Plan) -> Iterator[HostCall]:
        for item in plan:
            if isinstance(item, Run):
                self._waiting.append(item)
            elif isinstance(item, Loop):
                for _ in range(item.times):
                    yield from self._add(item.body)
            elif isinstance(item, Until):
                yield from self._add_until(item)
            elif isinstance(item, Skippable):
                # Its gate may be shut only because the program has stopped.
                yield from self._add(item.body)
            elif item.gate is None:
                yield from self._catch_up()
                yield from self._call(item)
            else:
                self._waiting.append(item)
                self._gated += 1
                while self._gated >= self._forecast.lookahead:
                    yield from self._advance()

    def _add_until(self, loop: Until) -> Iterator[HostCall]:
        for runs in loop.runs_between_looks():
            for _ in range(runs):
                yield from self._add(loop.body)
            flag = None
            while flag is None:
                flag = yield from self._advance(loop.flag)
            if not flag:
                return

    def _catch_up(self) -> Iterator[HostCall]:
        while self._gated:
            yield from self._advance()
        while self._waiting:
            run = self._waiting.popleft()
            assert isinstance(run, Run)
            self.replay.add(run)

    def _advance(self, flag: Place | None = None) -> Generator[HostCall, None, bool | None]:
        """Submit as far as the forecast says, and look. Returns the flag, if all that waited has now run."""
        assert self._state is not None
        submitted, most = [], min(self._forecast.lookahead, self._gated)
        # Where in `submitted` each gated call is.
        calls: list[int] = []
        while self._waiting and (len(calls) < most or (flag and most == self._gated)):
            submitted.append(item := self._waiting.popleft())
            if isinstance(item, Run):
                self.replay.add(item)
            else:
                calls.append(len(submitted) - 1)
        seen = self.replay.read([(self._state, _STATE.size), *([(flag, 4)] if flag else [])])
        total, has_stopped = _STATE.unpack_from(seen)
        reached = (total - self._forecast.reached) % (1 << 32)
        self._forecast.reached += reached
        self._gated -= reached
        if not has_stopped:
            return None if self._waiting else any(seen[_STATE.size :])
        call, *undone = submitted[calls[reached - 1] :]
        assert isinstance(call, HostCall)
        self._waiting.extendleft(reversed(undone))
        yield from self._call(call)
        return None

    def _call(self, call: HostCall) -> Iterator[HostCall]:
        self._forecast.note(call)
        yield call
        self.replay = self._begin()
