"""A process that measures on request, and that may fail, hang or crash without harm to the others."""

import contextlib
import multiprocessing
import os
import traceback
from multiprocessing.connection import Connection
from typing import Any

from measuring import Backend, Bench, Job

EXIT_SECONDS = 10


class WorkerError(Exception):
    def __init__(self, message: str, after_another: bool) -> None:
        super().__init__(message)
        # An earlier failure in the same process may be to blame.
        self.after_another = after_another


def _serve(connection: Connection, backend: Backend, small: bool, cache: str, make: type) -> None:
    # A first call finds nothing on disk but what is in `cache`.
    os.environ.update(VKTRACE_CACHE_DIR=cache, __GL_SHADER_DISK_CACHE="0", MESA_SHADER_CACHE_DISABLE="true")
    bench = None
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        while True:
            method, job = connection.recv()
            try:
                bench = bench or make(backend, small)
                answer = getattr(bench, method)(job), None
            except Exception as error:
                traceback.print_exc()
                answer = None, f"{type(error).__name__}: {error}"
            connection.send(answer)


class Worker:
    def __init__(
        self, backend: Backend, small: bool, cache: str, timeout: float, bench: type = Bench
    ) -> None:
        self.timeout, self.has_failed = timeout, False
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        arguments = (theirs, backend, small, cache, bench)
        self._process = context.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def ask(self, method: str, job: Job) -> Any:
        """Call a method of the process's `Bench`."""
        try:
            self._connection.send((method, job))
            if self._connection.poll(self.timeout):
                answer, error = self._connection.recv()
            else:
                self._process.kill()
                self._process.join(EXIT_SECONDS)
                error = f"no answer in {self.timeout:g} s"
        except (EOFError, ConnectionError):
            self._process.join(EXIT_SECONDS)
            error = f"its process ended with status {self._process.exitcode}"
        if error is None:
            return answer
        after_another, self.has_failed = self.has_failed, True
        raise WorkerError(error, after_another)

    def dismiss(self) -> None:
        self._connection.close()

    def wait(self) -> None:
        self._process.join(EXIT_SECONDS)
        self._process.kill()


def stop(workers: list[Worker]) -> None:
    """Return once they have all left the device."""
    for worker in workers:
        worker.dismiss()
    for worker in workers:
        worker.wait()
