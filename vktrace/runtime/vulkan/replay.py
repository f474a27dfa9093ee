"""The plan in which a recording's command buffers run, and its submission."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vktrace.compiler.program import HostCall
from vktrace.runtime.vulkan.api import Handle
from vktrace.runtime.vulkan.commands import EVERYTHING, HOST_READS, Place
from vktrace.runtime.vulkan.stream import MAX_COMMAND_BUFFERS, Stream


class Run(NamedTuple):
    command_buffer: Handle
    # A load of 1 is what one submission may hold.
    load: float


class Loop(NamedTuple):
    times: int
    body: "Plan"


class Skippable(NamedTuple):
    """A long branch, which does nothing if the word at `flag` is zero."""

    flag: Place
    body: "Plan"


class Until(NamedTuple):
    """Runs `body` until the word at `flag` is zero. Runs past the end are wasted, but looks take time."""

    flag: Place
    body: "Plan"
    max_chunks: int
    # One more run comes between looks for every so many that the loop has lasted.
    patience: int

    def runs_between_looks(self) -> Iterator[int]:
        done = 0
        while True:
            runs = min(done // self.patience + 1, self.max_chunks)
            yield runs
            done += runs


Plan = list[Run | Loop | Until | Skippable | HostCall]


class Replay:
    """Gathers command buffers into as few submissions as the watchdog allows.

    A barrier also orders the work of earlier submissions, so a program can be cut anywhere.
    """

    def __init__(self, stream: Stream, table: bytes) -> None:
        self._stream, self._table = stream, table
        self._pending: list[Handle] = []
        self._load = 0.0

    def run(self, plan: Plan) -> None:
        """Submit a plan that has no calls to Python, or leave its end pending."""
        for item in plan:
            if isinstance(item, Run):
                self.add(item)
            elif isinstance(item, Loop):
                for _ in range(item.times):
                    self.run(item.body)
            elif isinstance(item, Skippable):
                if any(self.read([(item.flag, 4)])):
                    self.run(item.body)
            else:
                assert isinstance(item, Until)
                self._run_until(item)

    def add(self, run: Run) -> None:
        if self._pending and (self._load + run.load > 1 or len(self._pending) == MAX_COMMAND_BUFFERS):
            self.flush()
        self._pending.append(run.command_buffer)
        self._load += run.load

    def _run_until(self, loop: Until) -> None:
        for runs in loop.runs_between_looks():
            for _ in range(runs):
                self.run(loop.body)
            if not any(self.read([(loop.flag, 4)])):
                return

    def read(self, spans: Sequence[tuple[Place, int]]) -> bytes:
        """Submit what is pending, wait, and return these bytes in a row. They must fit into an outbox."""
        stream = self._stream
        commands = stream.begin_transfer()
        start = end = stream.next_outbox()
        for place, size in spans:
            commands.copy(place, stream.outboxes.place(end), size)
            end += size
        commands.barrier(HOST_READS)
        commands.barrier(EVERYTHING)
        self._pending.append(commands.end())
        stream.note_settling(serial := self.flush())
        stream.wait(serial)
        if spans:
            stream.outboxes.invalidate(start, end - start)
        return bytes(stream.outboxes.view[start:end])

    def flush(self, mirror: bool = False) -> int:
        stream = self._stream
        if self._pending or self._table or mirror:
            stream.submit(self._pending, self._table, mirror)
            self._pending, self._table, self._load = [], b"", 0.0
        return stream.context.submitted
