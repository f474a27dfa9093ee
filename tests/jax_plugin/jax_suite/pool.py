"""Hands cases to worker processes, and replaces a worker that crashes or hangs."""

import multiprocessing
import os
import time
from collections import Counter, defaultdict
from multiprocessing.connection import wait

from tests.jax_plugin.jax_suite.records import Record
from tests.jax_plugin.jax_suite.worker import LOADED, serve

# What importing JAX and a file of tests may take. A case's own limit starts after that.
LOADING_SECONDS = 300


def _file_of(subject):
    return subject.partition(":")[0]


class _Worker:
    def __init__(self, settings):
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, settings))
        self.process.start()
        theirs.close()
        self.subject, self.due = "", 0.0

    def ask(self, request, subject):
        self.subject, self.due = subject, time.monotonic() + LOADING_SECONDS
        self.connection.send((request, subject))

    def answer(self):
        """What it replied, or a record of why it did not."""
        try:
            if self.connection.poll():
                return self.connection.recv()
            reason = "It hung."
        except (EOFError, OSError):
            self.process.join(5)
            reason = f"The process ended with status {self.process.exitcode}."
        self.stop()
        return Record(self.subject, "crashed", reason)

    def stop(self):
        self.process.kill()
        self.process.join()
        self.connection.close()


class Pool:
    def __init__(self, settings, size, case_limit, deadline):
        self._settings, self._size, self._case_limit, self._deadline = settings, size, case_limit, deadline
        self._idle, self._busy = [], []
        # Some tests iterate over sets, and every process must generate the same cases.
        os.environ["PYTHONHASHSEED"] = "0"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for worker in self._idle + self._busy:
            worker.stop()

    def list_cases(self, files):
        names = []
        for answer in self._answers("list", files, float("inf")):
            if isinstance(answer, Record):
                # Its cases count against the plugin if the CPU can load it.
                print(f"{answer.name} could not be loaded. {answer.message[:200]}")
            else:
                names += answer
        return names

    def run_cases(self, names):
        return self._answers("run", names, self._deadline)

    def _take(self, pending, worker):
        """A worker stays with its file, since loading one is slow. Then it helps where the most is left."""
        file = _file_of(worker.subject)
        if file not in pending:
            workers = Counter(_file_of(each.subject) for each in self._busy)
            file = max(pending, key=lambda each: len(pending[each]) / (1 + workers[each]))
        subject = pending[file].pop()
        if not pending[file]:
            del pending[file]
        return subject

    def _answers(self, request, subjects, deadline):
        pending = defaultdict(list)
        for subject in reversed(subjects):
            pending[_file_of(subject)].append(subject)
        while (pending or self._busy) and time.monotonic() < deadline:
            while pending and len(self._busy) < self._size:
                self._busy.append(self._idle.pop() if self._idle else _Worker(self._settings))
                self._busy[-1].ask(request, self._take(pending, self._busy[-1]))
            ready = wait([worker.connection for worker in self._busy], timeout=1)
            for worker in [w for w in self._busy if w.connection in ready or time.monotonic() > w.due]:
                answer = worker.answer()
                if answer == LOADED:
                    worker.due = time.monotonic() + self._case_limit
                    continue
                self._busy.remove(worker)
                self._idle += [] if worker.connection.closed else [worker]
                if isinstance(answer, Exception):
                    raise answer
                yield answer
