"""Sharded safetensors, as on the Hugging Face hub: an index in JSON names the file of each tensor."""

import contextlib
import functools
import json
import os
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PureWindowsPath
from typing import IO, Any

from vktrace.core.errors import FileFormatError
from vktrace.core.files import has_ending, link_chain, replacing
from vktrace.io import _safetensors_format, _stored
from vktrace.io._stored import Contents, Stored

INDEX_SUFFIX = ".safetensors.index.json"
SHARD_ENDING = r"(?i:(\.[0-9a-f]{8})?-\d{5,}-of-\d{5,}\.safetensors)"
# Far below the 256 open files that macOS allows a process by default.
_MAX_OPEN = 16

Reader = Callable[[IO[bytes], Path], Contents]


def _index(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        text = file.read(min(path.stat().st_size, _stored.MAX_JSON_BYTES))
    if not text:
        raise FileFormatError(f"The index of shards {path} is empty.")
    index = _stored.parse_json(text, f"The index of shards {path}")
    if "weight_map" not in index:
        raise FileFormatError(f"{path} is JSON, but no index of shards: it has no `weight_map`.")
    files = index["weight_map"]
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise FileFormatError(
            f"The index of shards {path} is damaged: its `weight_map` does not map tensors to file names."
        )
    return index


def _home(path: Path, names: Collection[str]) -> Path:
    """Of `path` and the files that it links to, the index that has the shards `names` beside it.

    A link of another name, such as `latest`, stands for the checkpoint that it points to. A link of the same
    name stands in for one file, so the shards beside it come first.
    """
    chain = link_chain(path)
    ranked = sorted(chain, key=lambda index: index.name != chain[-1].name)
    return next(
        (index for index in ranked if all(os.path.isfile(index.parent / x) for x in names)), ranked[0]
    )


def _check_name(path: Path, name: str) -> None:
    # Only the name is judged, because a download cache keeps every shard as a link to another folder.
    # Windows' rules know both kinds of slash, and drives.
    parts = PureWindowsPath(name)
    if parts.anchor or ".." in parts.parts or not name.isprintable():
        raise FileFormatError(f"{path} names the shard {name!r:.200}, which is outside its folder.")


class _OpenShards:
    """Keeps the shards that were used last open, and opens the others again when they are needed."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._open: dict[Path, tuple[IO[bytes], Contents]] = {}
        self._versions: dict[Path, tuple[int, int]] = {}

    def tensors(self, path: Path) -> Mapping[str, Stored]:
        self._open[path] = self._open.pop(path) if path in self._open else self._opened(path)
        if len(self._open) > _MAX_OPEN:
            self._open.pop(next(iter(self._open)))[0].close()
        return self._open[path][1].tensors

    def fetch(self, path: Path, name: str) -> Any:
        return self.tensors(path)[name].fetch()

    def close(self) -> None:
        for file, _ in self._open.values():
            file.close()

    def _opened(self, path: Path) -> tuple[IO[bytes], Contents]:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(open(path, "rb"))
            status = os.fstat(file.fileno())
            version = status.st_size, status.st_mtime_ns
            if self._versions.setdefault(path, version) != version:
                raise FileFormatError(f"{path} changed while its checkpoint was being loaded.")
            contents = self._reader(file, path)
            on_failure.pop_all()
        return file, contents


def read(path: Path, read_shard: Reader, files: contextlib.ExitStack) -> Contents:
    """Checks every shard's header. The tensors can be fetched until `files` is closed."""
    index = _index(path)
    places = index["weight_map"]
    names = dict.fromkeys(places.values())
    for name in names:
        _check_name(path, name)
    folder = _home(path, names).parent
    shards = files.enter_context(contextlib.closing(_OpenShards(read_shard)))
    tensors: dict[str, Stored] = {}
    for name in names:
        if not os.path.isfile(shard := folder / name):
            raise FileFormatError(f"{path} names the shard {name!r:.200}, but there is no such file.")
        tensors |= {
            key: tensor._replace(fetch=functools.partial(shards.fetch, shard, key))
            for key, tensor in shards.tensors(shard).items()
            if places.get(key) == name
        }
    if missing := [key for key in places if key not in tensors]:
        raise FileFormatError(
            f"The shards lack tensors that {path} places in them: {_stored.listed(missing)}."
        )
    return Contents(tensors, _safetensors_format.description_in(index.get("metadata"), path))


def _divided(tensors: Mapping[str, Stored], max_bytes: int) -> list[dict[str, Stored]]:
    shards: list[dict[str, Stored]] = []
    room = 0
    for name, tensor in tensors.items():
        if not shards or tensor.nbytes > room:
            shards.append({})
            room = max_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    return shards


def _named_shards(path: Path) -> set[str]:
    try:
        return set(_index(path)["weight_map"].values())
    except (OSError, FileFormatError):
        return set()


def _own_shards(path: Path, stem: str) -> set[str]:
    """The files that the index at `path` names, and that are named after it. Any other may be shared."""
    return {name for name in _named_shards(path) if re.fullmatch(re.escape(stem) + SHARD_ENDING, name)}


def write(path: Path, contents: Contents, max_bytes: int) -> None:
    """No old shard is touched until the new index is in place, so a crash leaves one whole checkpoint.

    Through a link, it replaces the checkpoint that `read` would give: the index and the shards beside it.
    """
    path = _home(path, names) if (names := _named_shards(path)) else link_chain(path)[-1]
    stem = path.name[: -len(INDEX_SUFFIX)] if has_ending(path, INDEX_SUFFIX) else path.stem
    shards = _divided(contents.tensors, max_bytes)
    endings = [f"-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    is_taken = any(os.path.lexists(path.with_name(stem + ending)) for ending in endings)
    prefix = f"{stem}.{secrets.token_hex(4)}" if is_taken else stem
    files = {prefix + ending: shard for ending, shard in zip(endings, shards, strict=True)}
    metadata: dict[str, Any] = {"total_size": sum(tensor.nbytes for tensor in contents.tensors.values())}
    if contents.description:
        metadata[_safetensors_format.DESCRIPTION_KEY] = contents.description
    index = {
        "metadata": metadata,
        "weight_map": {key: name for name, shard in files.items() for key in shard},
    }

    spare = _own_shards(path, stem) - files.keys()
    try:
        for name, shard in files.items():
            with replacing(path.with_name(name)) as file:
                _safetensors_format.write(file, Contents(shard, None))
        with replacing(path, follow_links=False) as file:
            file.write(json.dumps(index, indent=2).encode())
    except BaseException:
        # An interrupt may come just after the new index took its place.
        spare = files.keys() - _own_shards(path, stem)
        raise
    finally:
        for name in spare:
            with contextlib.suppress(OSError):
                path.with_name(name).unlink()
