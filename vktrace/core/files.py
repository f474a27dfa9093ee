"""Paths, and writing a file so that a failure leaves the old one."""

import contextlib
import errno
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

FilePath = str | os.PathLike[str]
# Linux's limit.
_MAX_LINKS = 40
_CHECKSUM = re.compile("[0-9a-f]{30,}")


def has_ending(path: FilePath, *endings: str) -> bool:
    """Whether the name ends in one of these lower-case endings, in any case."""
    return os.fspath(path).lower().endswith(endings)


def link_chain(path: FilePath) -> list[Path]:
    """`path`, and each file that it leads to as a symbolic link.

    It stops at a link to a file whose name is a checksum. That is a blob of a download cache, which other
    links share, so it must never be written.
    """
    chain = [Path(path)]
    while (link := chain[-1]).is_symlink():
        if len(chain) > _MAX_LINKS:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), os.fspath(path))
        target = link.parent / link.readlink()
        if _CHECKSUM.fullmatch(target.name) and not target.is_symlink():
            break
        chain.append(target)
    return chain


@contextlib.contextmanager
def replacing(path: FilePath, *, follow_links: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes `path`'s place only once it is complete, so a failure leaves the old one.

    With `follow_links`, a symbolic link stays a link and the file at the end of `link_chain` is replaced.
    """
    target = (link_chain(path)[-1] if follow_links else Path(path)).absolute()
    draft = target.parent / f".vktrace-{secrets.token_hex(8)}.tmp"
    try:
        with open(draft, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists() and not target.is_symlink():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        if error.filename == str(draft):  # The user has never heard of the draft.
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
