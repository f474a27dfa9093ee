"""Runs jobs in waves. A wave's jobs compile side by side, and are then timed one at a time.

Every process of a wave has the same back end, and all of them end before the next wave starts.
"""

import contextlib
import queue
import re
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from catalogue import SHORT, memory_gib
from measuring import PEER, Backend, Job
from results import Results
from workers import Worker, WorkerError, stop

_OUT_OF_MEMORY = re.compile(r"out.?of.?(device.)?memory|MemoryError|RESOURCE_EXHAUSTED|failed to alloc", re.I)


def pack(jobs: list[Job], capacity_gib: float) -> list[list[Job]]:
    """Few waves that each fit in memory. Large jobs come first, which also take the longest to compile."""
    waves: list[list[Job]] = []
    for job in sorted(jobs, key=lambda job: -memory_gib(job.row)):
        for wave in waves:
            if sum(memory_gib(each.row) for each in (*wave, job)) <= capacity_gib:
                wave.append(job)
                break
        else:
            waves.append([job])
    return waves


def _in_threads(tasks: list[Callable[[], None]]) -> None:
    # As daemons, they cannot hold up Ctrl-C.
    threads = [threading.Thread(target=task, daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@dataclass
class Runner:
    results: Results
    processes: int
    capacity_gib: float
    timeout: float
    small: bool = False
    profile: bool = False
    _again: list[Job] = field(default_factory=list)
    _ran_out_of_memory: set[Job] = field(default_factory=set)

    def side_by_side(self, jobs: list[Job]) -> None:
        """Measure jobs of one back end quickly. Their first calls compete for the machine."""
        capacity = float("inf") if self.small else self.capacity_gib
        while jobs:
            for wave in pack(jobs, capacity):
                with tempfile.TemporaryDirectory() as caches:
                    self._wave(wave, lambda: tempfile.mkdtemp(dir=caches))
            jobs, self._again, capacity = self._again, [], capacity / 2

    def alone(self, job: Job) -> None:
        """Measure a job in a quiet machine, from an empty cache. Then time a first call from a full one."""
        self._ran_out_of_memory.add(job)  # No other job can be what filled it.
        with tempfile.TemporaryDirectory() as cache:
            self._wave([job], lambda: cache)
            self.results.add(job, {"alone": True})
            if job.backend != PEER and not self.results.has_failed(job):
                worker = self._start(job.backend, cache)
                with self._attempt(job):
                    self.results.add(job, {"warm_call_s": worker.ask("first_call", job)[0]["first_call_s"]})
                stop([worker])

    def _start(self, backend: Backend, cache: str) -> Worker:
        return Worker(backend, self.small, cache, self.timeout)

    @contextlib.contextmanager
    def _attempt(self, job: Job) -> Iterator[None]:
        """A job that may have failed through no fault of its own gets another turn."""
        try:
            yield
        except WorkerError as error:
            if error.after_another:
                self._again.append(job)
            elif _OUT_OF_MEMORY.search(str(error)) and job not in self._ran_out_of_memory:
                self._ran_out_of_memory.add(job)
                self._again.append(job)
            else:
                self.results.fail(job, str(error))

    def _wave(self, jobs: list[Job], new_cache: Callable[[], str]) -> None:
        start = time.perf_counter()
        workers: list[Worker] = []
        compiled: dict[Job, Worker] = {}

        def compile_all(waiting: queue.SimpleQueue[Job]) -> None:
            worker = None
            with contextlib.suppress(queue.Empty):
                while job := waiting.get_nowait():
                    if worker is None or worker.has_failed:
                        workers.append(worker := self._start(job.backend, new_cache()))
                    with self._attempt(job):
                        self.results.add_first_call(job, *worker.ask("first_call", job))
                        compiled[job] = worker

        # Short rows share a process, which outlives the others and so has the device to itself.
        short, long = queue.SimpleQueue[Job](), queue.SimpleQueue[Job]()
        for job in jobs:
            (short if job.row in SHORT else long).put(job)
        lanes = [short] * (not short.empty())
        lanes += [long] * min(long.qsize(), max(self.processes - len(lanes), 1))
        _in_threads([lambda lane=lane: compile_all(lane) for lane in lanes])
        print(
            f"Compiled {len(compiled)} of {len(jobs)} in {time.perf_counter() - start:.0f} s", file=sys.stderr
        )

        last = {job: worker for job, worker in compiled.items() if job.row in SHORT}
        self._time({job: compiled[job] for job in jobs if job in compiled and job not in last})
        stop([worker for worker in workers if worker not in last.values()])
        self._time(last)
        stop(list(last.values()))
        print(f"The wave took {time.perf_counter() - start:.0f} s", file=sys.stderr)

    def _time(self, compiled: dict[Job, Worker]) -> None:
        for job, worker in compiled.items():
            with self._attempt(job):
                figures = worker.ask("steady_calls", job)
                self.results.add(job, figures)
                print(f"{job.configuration} {job.row}: {figures['ms']:.3f} ms", file=sys.stderr)
                if self.profile and job.backend != PEER:
                    print(f"{worker.ask('profile', job)}\n", file=sys.stderr)
