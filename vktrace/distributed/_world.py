"""Joins the MPI job, and sees to it that no rank waits for one that will never come.

Every collective opens with a roll call, in which the ranks compare a digest of what they are about to do.
A rank that ends answers roll calls until all have ended, and one that raises aborts the job.
"""

import atexit
import functools
import hashlib
import json
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from vktrace.core.errors import DistributedError
from vktrace.runtime import launcher

_ENDED = 0


class World:
    """This process's place in a job of several ranks."""

    def __init__(self, mpi: Any) -> None:
        self.mpi = mpi
        # A communicator of our own keeps these messages apart from the user's.
        self.communicator = mpi.COMM_WORLD.Dup()
        self.rank, self.size = self.communicator.Get_rank(), self.communicator.Get_size()
        self._process = os.getpid()
        self._report, sys.excepthook = sys.excepthook, self._abort
        atexit.register(self._leave)

    def gather(self, own: np.ndarray) -> np.ndarray:
        """Every rank's array, along a new first axis."""
        gathered = np.empty((self.size, *own.shape), own.dtype)
        self.communicator.Allgather(np.ascontiguousarray(own), gathered)
        return gathered

    def agree(self, action: str, details: Sequence[str] = ()) -> None:
        """Raise on every rank, unless all are about to do the same."""
        text = json.dumps([action, *details]).encode()
        digest = int.from_bytes(hashlib.blake2b(text, digest_size=7).digest()) + 1
        digests, lengths = self.gather(np.array([digest, len(text)], np.int64)).T
        if (digests == digest).all():
            return
        if (digests == _ENDED).any():
            raise DistributedError(
                f"Rank {self.rank} called {action}, but rank {np.argmax(digests == _ENDED)} has ended. "
                "Every rank must make the same collective calls, in the same order."
            )
        rows = self.gather(np.frombuffer(text.ljust(lengths.max()), np.uint8))
        other = int(np.argmax(digests != digests[0]))
        raise DistributedError(_difference(other, *(json.loads(rows[n].tobytes()) for n in (0, other))))

    def _abort(self, *error: Any) -> None:
        try:
            print(f"Rank {self.rank} of {self.size} failed, which ends the job:", file=sys.stderr)
            self._report(*error)
            sys.stderr.flush()
            sys.stdout.flush()
        finally:
            if self._is_member():
                self.mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        if self._is_member():
            sys.stdout.flush()
            while (self.gather(np.array([_ENDED, 0], np.int64))[:, 0] != _ENDED).any():
                pass

    def _is_member(self) -> bool:
        # A forked child inherits these hooks, but is no rank.
        return os.getpid() == self._process and not self.mpi.Is_finalized()


def _difference(other: int, first: list[str], second: list[str]) -> str:
    if first[0] != second[0]:
        return f"The ranks are out of step: rank 0 called {first[0]}, but rank {other} called {second[0]}."
    pairs = zip([*first, "nothing more"], [*second, "nothing more"], strict=False)
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    return f"The ranks differ in {first[0]}: where rank 0 has {ours}, rank {other} has {theirs}."


@functools.cache
def world() -> World | None:
    """The job that this process belongs to, or None if it is alone."""
    if not launcher.may_have_peers():
        return None
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DistributedError(
            f"This process is one of several ranks, but MPI cannot be loaded: {error}\n"
            f"Install an MPI library, and `vktrace[mpi]`.{launcher.advice()}"
        ) from error
    found, announced = MPI.COMM_WORLD.Get_size(), launcher.announced_size()
    if announced not in (None, found):
        raise DistributedError(
            f"The launcher started {announced} ranks, but MPI sees {found}. "
            f"mpi4py must use the MPI library that the launcher belongs to.{launcher.advice()}"
        )
    return World(MPI) if found > 1 else None


def rank() -> int:
    """This process's number, from 0 to `size() - 1`."""
    job = world()
    return 0 if job is None else job.rank


def size() -> int:
    """The number of ranks in the job."""
    job = world()
    return 1 if job is None else job.size
