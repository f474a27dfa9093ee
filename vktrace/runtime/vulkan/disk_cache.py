"""A bounded store of bytes on disk, in which any fault is only a miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_FORMAT = "v1"
_DIGEST_BYTES = hashlib.sha256().digest_size
# Each shard is bounded by itself, so that a write lists a few files and never the whole cache.
_SHARDS = 256


class DiskCache:
    """An entry is one file: a SHA-256 of the entry's name and contents, then the contents.

    Files appear by an atomic rename, so any number of processes may share the folder. Unlike
    `core.files.replacing`, a write does not wait for the disk: the checksum finds a torn entry.
    """

    def __init__(self, folder: Path, limit_bytes: int = 512 << 20) -> None:
        self._folder = folder / _FORMAT
        self._shard_bytes = limit_bytes // _SHARDS

    def get(self, *key: str) -> bytes | None:
        path = self._path(key)
        try:
            with path.open("rb") as file:
                digest, contents = file.read(_DIGEST_BYTES), file.read(self._shard_bytes)
        except OSError:
            return None
        if digest != _checksum(path, contents):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # Eviction goes by last use.
        return contents

    def put(self, contents: bytes, *key: str) -> None:
        path, size = self._path(key), _DIGEST_BYTES + len(contents)
        if size > self._shard_bytes:
            return
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            _evict(path.parent, self._shard_bytes - size)
            descriptor, temporary = tempfile.mkstemp(dir=path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.write(_checksum(path, contents) + contents)
                os.replace(temporary, path)
            except BaseException:
                os.unlink(temporary)
                raise

    def _path(self, key: tuple[str, ...]) -> Path:
        name = hashlib.sha256(repr(key).encode()).hexdigest()
        return self._folder / name[:2] / name[2:]


def _checksum(path: Path, contents: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + contents).digest()


def _evict(shard: Path, room: int) -> None:
    """Delete the least recently used files until the rest fit in `room` bytes."""
    files = []
    for path in shard.iterdir():
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            files.append((status.st_mtime_ns, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
