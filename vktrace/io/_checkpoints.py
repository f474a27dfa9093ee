"""Saves and loads trees of arrays, with one tensor at a time in host memory."""

import codecs
import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from vktrace import tree
from vktrace.calls.array import from_host
from vktrace.core import dtypes
from vktrace.core.errors import (
    ArgumentError,
    DTypeError,
    FileFormatError,
    IntegerOverflowError,
    ShapeError,
    suggestion,
)
from vktrace.core.files import FilePath, has_ending, replacing
from vktrace.core.key_dtype import KEY, records_of
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.io import _descriptions, _layouts, _npz_format, _safetensors_format, _shards
from vktrace.io._descriptions import SCALARS, Exact, Keys, Saved, is_compound
from vktrace.io._signatures import SIGNATURE_BYTES, recognized_format
from vktrace.io._stored import HOST_KINDS, Contents, Stored, is_count, listed
from vktrace.runtime.device import Device

DEFAULT_SHARD_BYTES = 2 << 30
_WRITERS = {".safetensors": _safetensors_format.write, ".npz": _npz_format.write}


def save_checkpoint(path: FilePath, tree: Any, *, max_shard_bytes: int | None = None) -> None:
    """Save a tree of arrays, quantised arrays, random keys, numbers and strings.

    The ending of `path` picks the format: `.safetensors`, `.npz`, or `.safetensors.index.json` for shards
    beside that index, of at most `max_shard_bytes` (2 GiB) or one tensor each. Tensors are named after their
    place, as in `layers.0.weight`. If saving fails, the checkpoint that was at `path` stays whole.

    >>> vktrace.io.save_checkpoint("model.safetensors", {"layers": [{"weight": np.ones((2, 3))}], "step": 7})
    """
    path = Path(path)
    if has_ending(path, _shards.INDEX_SUFFIX):
        limit = DEFAULT_SHARD_BYTES if max_shard_bytes is None else max_shard_bytes
        if not is_count(limit) or not limit:
            raise ArgumentError(f"max_shard_bytes must be a positive integer, not {limit!r}.")
        _shards.write(path, _descriptions.describe(tree), limit)
    elif max_shard_bytes is not None:
        raise ArgumentError(
            f"Shards need the path of their index, such as model{_shards.INDEX_SUFFIX}, not {path}."
        )
    elif path.suffix.lower() in _WRITERS:
        contents = _descriptions.describe(tree, holds_complex128=path.suffix.lower() == ".npz")
        with replacing(path) as file:
            _WRITERS[path.suffix.lower()](file, contents)
    else:
        raise ArgumentError(
            f"A checkpoint's name ends in {', '.join(_WRITERS)} or {_shards.INDEX_SUFFIX}, unlike {path}."
        )


def load_checkpoint(
    path: FilePath,
    *,
    like: Any = None,
    dtype: Any = None,
    device: Device | None = None,
    transform: Callable[[str, np.ndarray], Any] | None = None,
) -> Any:
    """Load a safetensors file, an .npz file, an index of shards, or the one of those in a folder.

    The result is the tree that `save_checkpoint` was given, with a dict for each instance of a class. Another
    program's file gives a dict by name. Each tensor goes to the device before the next is read.

    like       A tree whose structure and dtypes the result takes; `eval_shape` makes one with no data.
               Its names and shapes must be the file's.
    dtype      The dtype for all real floating arrays, in place of the file's or those of `like`.
    device     The device to commit the arrays to.
    transform  `transform(name, numpy_array)` makes each array's leaf, in place of the transfer to the device.

    >>> vktrace.io.save_checkpoint("model.npz", {"weight": np.ones((2, 3), np.float32)})
    >>> vktrace.io.load_checkpoint("model.npz", dtype=np.float16)["weight"].dtype
    dtype('float16')
    """
    dtype = None if dtype is None else dtypes.canonical(dtype)
    if dtype is not None and dtype not in dtypes.FLOATS:
        raise DTypeError(
            f"load_checkpoint converts to a floating dtype only, not to {dtype}.",
            "see `quantize` for small weights.",
        )
    if device is not None and not isinstance(device, Device):
        raise ArgumentError(
            f"load_checkpoint needs a device, not {device!r}.", "pick one of `vktrace.devices()`."
        )
    if device is not None and transform is not None:
        raise ArgumentError(
            "`transform` places the arrays itself, so `device` would have no effect.",
            "use `with vktrace.default_device(device):`.",
        )

    path = _choose_file(Path(path))
    loader = _Loader(path, dtype, device, transform)
    with contextlib.ExitStack() as files:
        saved = _descriptions.interpret(_open(path, files), path)
        if like is None:
            loaded = tree.map(lambda name: loader.leaf(name, saved.leaves[name]), saved.names)
            if not saved.has_declared_axes and _was_an_instance(saved):
                _layouts.note_old_leaves(loaded)
            return loaded
        wanted, structure = _descriptions.named_leaves(like)
        if saved.has_declared_axes:
            axes = _layouts.declared_axes(like)
            saved.leaves.update(
                {name: _layouts.as_leaf(x, axes.get(name)) for name, x in saved.leaves.items()}
            )
        _check_fit(saved, wanted, path)
        return structure.unflatten([loader.leaf(name, saved.leaves[name], x) for name, x in wanted.items()])


def _was_an_instance(saved: Saved) -> bool:
    """For a checkpoint with a description, which a plain dict of plain tensors does not get."""
    is_flat = isinstance(saved.names, dict) and all(key == name for key, name in saved.names.items())
    return is_flat and all(isinstance(x, Stored) for x in saved.leaves.values())


def _choose_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    names = sorted(file.name for file in path.iterdir())
    # On other systems' disks and in archives, macOS keeps each file's attributes in a twin named `._NAME`.
    whole = [name for name in names if not re.search(rf"^\._|{_shards.SHARD_ENDING}$", name)]
    found = [name for name in whole if has_ending(name, *_WRITERS, _shards.INDEX_SUFFIX)]
    if len(found) > 1:
        raise FileFormatError(f"{path} holds several checkpoints, so name one: {listed(found)}.")
    if not found:
        raise FileFormatError(
            f"{path} holds no .safetensors file, .npz file or index of shards. "
            f"It has {listed(names) or 'no files'}."
        )
    return path / found[0]


def _head(file: IO[bytes]) -> bytes:
    head = file.read(SIGNATURE_BYTES)
    file.seek(0)
    return head


def _is_index(head: bytes, path: Path) -> bool:
    """A file's first bytes decide what it is. Only where they say nothing does its name count."""
    if _safetensors_format.is_safetensors(head) or _npz_format.is_zip(head):
        return False
    is_json = head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
    return is_json or (has_ending(path, ".json") and not recognized_format(head))


def _open(path: Path, files: contextlib.ExitStack) -> Contents:
    file = files.enter_context(open(path, "rb"))  # noqa: SIM115
    if _is_index(_head(file), path):
        return _shards.read(path, _read_tensors, files)
    return _read_tensors(file, path)


def _read_tensors(file: IO[bytes], path: Path) -> Contents:
    head = _head(file)
    if _safetensors_format.is_safetensors(head):
        return _safetensors_format.read(file, path)
    if _npz_format.is_zip(head):
        return _npz_format.read(file, path)
    if len(head) < 9:
        raise FileFormatError(
            f"{path} is cut off: it has {len(head)} bytes." if head else f"{path} is empty."
        )
    what = recognized_format(head) or (
        "an ONNX model, which `vktrace.onnx.load` reads" if has_ending(path, ".onnx") else None
    )
    expected = "no index of shards" if has_ending(path, ".json") else "neither a safetensors nor an .npz file"
    raise FileFormatError(f"{path} is {expected}." + (f" It is {what}." if what else ""))


def _is_floating(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype in _safetensors_format.FLOATS


def _summary(leaf: Any) -> str:
    """All that must agree between a saved leaf and the one that it is to replace."""
    if is_compound(leaf):
        return f"quantised weights {list(leaf.shape)}"
    if isinstance(leaf, Keys) or getattr(leaf, "dtype", None) is KEY:
        return f"keys {list(leaf.shape)}"
    if isinstance(leaf, str):
        return "a string"
    x = leaf.tensor if isinstance(leaf, Exact) else np.asarray(leaf) if type(leaf) in SCALARS else leaf
    if not isinstance(getattr(x, "dtype", None), np.dtype):
        return f"a {type(leaf).__name__}"
    if x.dtype.kind in HOST_KINDS:
        return f"{x.dtype.type.__name__.rstrip('_')} {list(x.shape)}"
    if x.dtype.kind == "c":
        return f"complex numbers {list(x.shape)}"
    kind = "floats" if _is_floating(x.dtype) else "booleans" if x.dtype == bool else "integers"
    return f"{kind} {list(x.shape)}"


def _check_fit(saved: Saved, wanted: dict[str, Any], path: Path) -> None:
    missing = [name for name in wanted if name not in saved.leaves]
    extra = [name for name in saved.leaves if name not in wanted]
    faults = [f"It lacks {listed(missing)}."] if missing else []
    faults += [f"It also has {listed(extra)}."] if extra else []
    pairs = {
        name: (_summary(saved.leaves[name]), _summary(x))
        for name, x in wanted.items()
        if name in saved.leaves
    }
    differing = [
        f"Its {name!r} is {own}, not {other}." for name, (own, other) in pairs.items() if own != other
    ]
    faults += differing[:6] + ([f"{len(differing) - 6} more differ."] if len(differing) > 6 else [])
    if faults:
        hint = suggestion(missing[0], extra) if missing else None
        raise ShapeError("\n".join([f"{path} does not fit `like`.", *faults]), hint)


@dataclass(frozen=True)
class _Loader:
    path: Path
    dtype: np.dtype | None
    device: Device | None
    transform: Callable[[str, np.ndarray], Any] | None

    def leaf(self, name: str, saved: Any, like: Any = None) -> Any:
        wanted = getattr(like, "dtype", None)
        if (
            isinstance(wanted, np.dtype)
            and wanted in dtypes.INEXACT
            and not isinstance(like, Tensor | ArrayType)
        ):
            wanted = dtypes.of_host(wanted)
        if isinstance(saved, Keys):
            return self._upload(records_of(saved.words.fetch()))
        if is_compound(saved):
            whole = tree.map(
                lambda part: self._upload(part.fetch()), saved, is_leaf=lambda x: isinstance(x, Stored)
            )
            return whole.astype(self.dtype or wanted or whole.dtype)
        if type(saved) in SCALARS and wanted is None:
            return saved
        weak_type = False
        if isinstance(saved, Exact):
            saved, weak_type = saved.tensor, saved.weak_type
            if wanted is None:
                is_replaced = self.dtype is not None and _is_floating(saved.dtype)
                wanted = saved.dtype if is_replaced or self.transform else dtypes.canonical(saved.dtype)
        data = saved.fetch() if isinstance(saved, Stored) else np.asarray(saved)
        if data.dtype.kind in HOST_KINDS:
            if self.transform is None:
                raise FileFormatError(
                    f"{name!r:.120} in {self.path} has the dtype {data.dtype}, which no device holds. "
                    "Keep it on the host with `transform=`.",
                )
            return self.transform(name, data)
        if self.dtype is not None and _is_floating(data.dtype):
            wanted = self.dtype
        if wanted is None and self.transform is not None:
            return self.transform(name, data)
        # Rebinding the name frees the file's copy before the transfer.
        data = self._converted(name, data, wanted)
        return self.transform(name, data) if self.transform else self._upload(data, weak_type)

    def _converted(self, name: str, data: np.ndarray, wanted: np.dtype | None) -> np.ndarray:
        try:
            return dtypes.narrow(
                data, wanted if wanted in dtypes.ALL else dtypes.of_host(wanted or data.dtype)
            )
        except (DTypeError, IntegerOverflowError) as error:
            hint = "ask for another dtype with `dtype=` or `like=`, or keep it on the host with `transform=`."
            raise type(error)(
                f"{name!r:.120} in {self.path} cannot be loaded. {error.args[0]}", hint
            ) from None

    def _upload(self, data: np.ndarray, weak_type: bool = False) -> Any:
        return from_host(data, ArrayType(data.shape, data.dtype, weak_type), self.device)
