"""Sharded safetensors, as on the Hugging Face hub: an index in JSON names the file of each tensor."""

import contextlib
import json
import re
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from vktrace.core.errors import FileFormatError
from vktrace.io import safetensors_format, stored
from vktrace.io.files import replacing
from vktrace.io.stored import Contents, Stored

INDEX_SUFFIX = ".safetensors.index.json"
SHARD_ENDING = r"(\.[0-9a-f]{8})?-\d{5,}-of-\d{5,}\.safetensors"


def _index(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        text = file.read(min(path.stat().st_size, stored.MAX_JSON_BYTES))
    index = stored.parse_json(text, str(path))
    files = index.get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise FileFormatError(
            f"{path} is JSON, but no index of shards: it has no `weight_map` of file names."
        )
    return index


def _shard_path(path: Path, name: str) -> Path:
    # Only the name is judged, because a download cache keeps every shard as a link to another folder.
    # Windows' rules know both kinds of slash, and drives.
    parts = PureWindowsPath(name)
    if parts.anchor or ".." in parts.parts or not name.isprintable():
        raise FileFormatError(f"{path} names the shard {name!r:.200}, which is outside its folder.")
    with contextlib.suppress(OSError):  # The name may be too long for any file.
        if (path.parent / name).is_file():
            return path.parent / name
    raise FileFormatError(f"{path} names the shard {name!r:.200}, but there is no such file.")


def read(path: Path, open_shard: Callable[[Path], Contents]) -> Contents:
    index = _index(path)
    files = index["weight_map"]
    tensors: dict[str, Stored] = {}
    for name, shard in {name: _shard_path(path, name) for name in files.values()}.items():
        tensors |= {
            key: tensor for key, tensor in open_shard(shard).tensors.items() if files.get(key) == name
        }
    if missing := [key for key in files if key not in tensors]:
        raise FileFormatError(
            f"The shards lack tensors that {path} places in them: {stored.listed(missing)}."
        )
    return Contents(tensors, safetensors_format.description_in(index.get("metadata"), path))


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


def _own_shards(path: Path, stem: str) -> set[str]:
    """The files that the index at `path` names, and that are named after it. Any other may be shared."""
    try:
        names = _index(path)["weight_map"].values()
    except (OSError, FileFormatError):
        return set()
    return {name for name in names if re.fullmatch(re.escape(stem) + SHARD_ENDING, name)}


def write(path: Path, contents: Contents, max_bytes: int) -> None:
    """No old shard is touched until the new index is in place, so a crash leaves one whole checkpoint."""
    shards, stem = _divided(contents.tensors, max_bytes), path.name.removesuffix(INDEX_SUFFIX)
    endings = [f"-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    is_taken = any(path.with_name(stem + ending).exists() for ending in endings)
    prefix = f"{stem}.{secrets.token_hex(4)}" if is_taken else stem
    files = {prefix + ending: shard for ending, shard in zip(endings, shards, strict=True)}
    metadata: dict[str, Any] = {"total_size": sum(tensor.nbytes for tensor in contents.tensors.values())}
    if contents.description:
        metadata[safetensors_format.DESCRIPTION_KEY] = contents.description
    index = {
        "metadata": metadata,
        "weight_map": {key: name for name, shard in files.items() for key in shard},
    }

    spare = _own_shards(path, stem) - files.keys()
    try:
        for name, shard in files.items():
            with replacing(path.with_name(name)) as file:
                safetensors_format.write(file, Contents(shard, None))
        with replacing(path) as file:
            file.write(json.dumps(index, indent=2).encode())
    except BaseException:
        # An interrupt may come just after the new index took its place.
        spare = files.keys() - _own_shards(path, stem)
        raise
    finally:
        for name in spare:
            with contextlib.suppress(OSError):
                path.with_name(name).unlink()
