"""Tells a process that an earlier one died in the middle of some work, as when a driver crashes."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


@contextlib.contextmanager
def watching_for_death(path: Path) -> Iterator[bool]:
    """Yields whether the last process to enter with this path never left.

    The file is locked and not empty meanwhile. The system lifts the lock of a process that dies, which tells
    it from one that is still at work. Without the file or the lock, nothing is noted and nothing concluded.
    """
    with contextlib.ExitStack() as stack:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("a+b", buffering=0))
            _lock(file)
            has_died = bool(file.read(1))
            stack.callback(file.truncate, 0)
            file.write(b"!")
        except OSError:
            has_died = False
        yield has_died


def _lock(file: BinaryIO) -> None:
    """Raises if another holds the lock. Closing the file lifts it."""
    file.seek(0)
    if sys.platform == "win32":
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
