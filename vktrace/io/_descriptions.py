"""Turns a tree into named tensors and a description in JSON, and reads such a description back.

The description is `{"version": 2, "tree": node, "leaves": {name: notes}, "axes": "declared"}`. A node is a
leaf's name, null, `{"list": [node, ...]}`, `{"tuple": [node, ...]}` or `{"dict": [[key, node], ...]}`. Only
leaves that are more than a plain tensor have notes, whose `kind` says what they are.
`_layouts` explains `axes`. A reader of version 1 may ignore that entry, so a file has version 2 if it holds a
tensor in another order than its leaf had. All others keep version 1, which earlier releases can read.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vktrace import tree, tree_util
from vktrace.calls.array import DeviceArray
from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, DTypeError, FileFormatError, UsageError
from vktrace.core.key_dtype import KEY, WORDS_PER_KEY
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.io import _layouts, _safetensors_format, _stored
from vktrace.io._stored import Contents, Stored
from vktrace.ops.keys import keys_to_words
from vktrace.quantization import QuantizedArray, check_layout

FIRST_VERSION, VERSION = 1, 2
MAX_NESTING = 100
VALUES = (bool, int, float, str)
# The leaves that come back as Python's own.
SCALARS = (*VALUES, complex)
_PARTS = ("words", "scales", "offsets")
_SETTINGS = ("bits", "group_size", "axis", "length")
_FLOATS = {dtype.name: dtype for dtype in dtypes.FLOATS}


class Exact(NamedTuple):
    """A device array whose type host data cannot express: a weak one, or one of 64-bit numbers."""

    tensor: Stored
    weak_type: bool


class Keys(NamedTuple):
    """Typed random keys, which a file holds as their words."""

    words: Stored

    @property
    def shape(self) -> tuple[int, ...]:
        return self.words.shape[:-1]


class Saved(NamedTuple):
    """A checkpoint's tree, with none of its data read yet."""

    # The tree, with each leaf's name in its place.
    names: Any
    # By name: a Stored, an Exact, Keys, one of SCALARS, or a QuantizedArray that holds Storeds.
    leaves: dict[str, Any]
    # False for an old checkpoint, which holds each leaf as it was in memory.
    has_declared_axes: bool = True


def is_compound(x: Any) -> bool:
    return isinstance(x, QuantizedArray)


def named_leaves(nest: Any) -> tuple[dict[str, Any], tree_util.PyTreeDef]:
    """The leaves under names such as `layers.0.weight`, in order, and the tree's structure."""
    pairs, structure = tree.flatten_with_path(nest, is_compound)
    named: dict[str, Any] = {}
    for path, leaf in pairs:
        _claim(named, tree_util.keystr(path, simple=True, separator="."), leaf)
    return named, structure


def _claim(named: dict[str, Any], name: str, value: Any) -> None:
    if name in named:
        raise ArgumentError(
            f"Two arrays of the tree would both be named {name!r}.", "rename one of their keys."
        )
    named[name] = value


def _outgoing(name: str, x: Any) -> Stored:
    if isinstance(x, DeviceArray):
        storage, shape, dtype = x.live_storage(), x.shape, x.dtype
        # `to_host` would keep its copy, until the whole tree was on the host.
        return Stored(
            shape, dtype, lambda: storage if isinstance(storage, np.ndarray) else storage.read(shape, dtype)
        )
    if isinstance(x, Tensor):
        raise ArgumentError(
            f"{name!r} is traced, and has no data to save.", "save outside `jit`, `grad` and `vmap`."
        )
    if not isinstance(x, np.ndarray | np.generic) or isinstance(x, np.ma.MaskedArray):
        raise ArgumentError(
            f"A checkpoint holds arrays, numbers and strings, but {name!r} is a {type(x).__name__}."
        )
    native = x.dtype if x.dtype.isnative else x.dtype.newbyteorder("=")
    if native not in (*_safetensors_format.DTYPES.values(), dtypes.COMPLEX128) or (
        native.itemsize == 1 and native not in dtypes.ALL
    ):
        raise DTypeError(f"{name!r} has the dtype {x.dtype}, which a checkpoint cannot hold.")
    return Stored(x.shape, native, lambda: np.asarray(x))


def _as_pairs(tensor: Stored) -> Stored:
    """safetensors has no complex128, so the parts go along a last axis of float64."""
    shape = (*tensor.shape, 2)
    return Stored(
        shape,
        dtypes.FLOAT64,
        lambda: np.ascontiguousarray(tensor.fetch(), tensor.dtype).view("f8").reshape(shape),
    )


def _from_pairs(pairs: Stored) -> Stored:
    if pairs.dtype != dtypes.FLOAT64 or pairs.shape[-1:] != (2,):
        raise ValueError(f"{pairs.dtype}{list(pairs.shape)} cannot hold the parts of complex numbers")
    return Stored(
        pairs.shape[:-1], dtypes.COMPLEX128, lambda: np.ascontiguousarray(pairs.fetch()).view("c16")[..., 0]
    )


def _node(nest: Any, next_name: Callable[[], str], depth: int = 0) -> Any:
    """A class becomes a dict of its fields, since a file that could name a class could run code."""
    if nest is None:
        return None
    if depth > MAX_NESTING:
        raise ArgumentError(f"A checkpoint's tree can be {MAX_NESTING} levels deep at most.")
    pairs = tree.leaves_with_path(nest, lambda x: x is not nest or is_compound(x))
    if pairs and not pairs[0][0]:
        return next_name()
    children = [_node(child, next_name, depth + 1) for _, child in pairs]
    if type(nest) in (list, tuple):
        return {type(nest).__name__: children}
    return {"dict": [[_key(path[0]), child] for (path, _), child in zip(pairs, children, strict=True)]}


def _key(step: Any) -> Any:
    if not isinstance(step, tree_util.DictKey):
        return tree_util.keystr([step], simple=True)
    if not isinstance(step.key, VALUES):
        raise ArgumentError(f"The keys of a checkpoint's dicts are strings or numbers, not {step.key!r:.60}.")
    return step.key


def describe(nest: Any, holds_complex128: bool = False) -> Contents:
    leaves, _ = named_leaves(nest)
    axes = _layouts.declared_axes(nest)
    tensors: dict[str, Stored] = {}
    notes: dict[str, dict[str, Any]] = {}
    for name, leaf in leaves.items():
        parts = {name: leaf}
        if isinstance(leaf, QuantizedArray):
            check_layout(leaf)
            settings = {setting: getattr(leaf, setting) for setting in _SETTINGS}
            notes[name] = {"kind": "quantized", "dtype": leaf.dtype.name, **settings}
            parts = {f"{name}.{part}": getattr(leaf, part) for part in _PARTS}
        elif isinstance(leaf, Tensor) and leaf.dtype is KEY:
            notes[name], parts = {"kind": "key"}, {name: keys_to_words(leaf)}
        elif type(leaf) in VALUES:
            notes[name], parts = {"kind": "value", "value": leaf}, {}
        elif type(leaf) is complex:
            notes[name], parts = {"kind": "complex", "real": leaf.real, "imag": leaf.imag}, {}
        elif isinstance(leaf, Tensor) and (leaf.weak_type or dtypes.real_of(leaf.dtype).itemsize == 8):
            notes[name] = {"kind": "exact", "weak_type": leaf.weak_type}
        for part_name, part in parts.items():
            tensor = _outgoing(part_name, part)
            if part_name in axes:
                tensor = _layouts.transposed(tensor, axes[part_name])
            if tensor.dtype == dtypes.COMPLEX128 and not holds_complex128:
                tensor, notes[name] = _as_pairs(tensor), {"kind": "pairs", "whole": notes.get(name)}
            _claim(tensors, part_name, tensor)
    if type(nest) is dict and not notes and nest.keys() == tensors.keys():
        return Contents(tensors, None)
    node, version = _node(nest, iter(leaves).__next__), VERSION if axes else FIRST_VERSION
    return Contents(
        tensors, json.dumps({"version": version, "tree": node, "leaves": notes, "axes": "declared"})
    )


def interpret(contents: Contents, path: Path) -> Saved:
    if contents.description is None:
        return Saved({name: name for name in contents.tensors}, dict(contents.tensors))
    description = _stored.parse_json(contents.description, f"The description of the tree in {path}")
    if (version := description.get("version")) not in (FIRST_VERSION, VERSION):
        raise FileFormatError(
            f"{path} is a checkpoint of version {version!r:.20}, "
            f"and this vktrace reads versions up to {VERSION}. A newer vktrace may read it."
        )
    try:
        reader = _Reader(contents.tensors, description["leaves"])
        names = reader.node(description["tree"])
        if reader.unused:
            raise ValueError(f"it leaves out {_stored.listed(list(reader.unused))}")
    except (KeyError, ValueError, UsageError) as error:
        fault = f"{error.args[0]!r:.120} is missing" if isinstance(error, KeyError) else error.args[0]
        raise FileFormatError(f"The description of the tree in {path} is damaged: {fault}") from None
    return Saved(names, reader.leaves, version == VERSION or description.get("axes") == "declared")


def _holds_words(tensor: Stored) -> bool:
    return tensor.dtype == dtypes.UINT32 and tensor.shape[-1:] == (WORDS_PER_KEY,)


class _Reader:
    """Raises KeyError or ValueError for whatever does not fit."""

    def __init__(self, tensors: Mapping[str, Stored], notes: Any) -> None:
        if not isinstance(notes, dict):
            raise ValueError("its notes are not an object")
        self.unused, self.notes = dict(tensors), notes
        self.leaves: dict[str, Any] = {}

    def node(self, node: Any, depth: int = 0) -> Any:
        match node:
            case None:
                return None
            case str(name) if name not in self.leaves:
                self.leaves[name] = self._leaf(name, self.notes.get(name))
                return name
            case _ if depth == MAX_NESTING:
                raise ValueError("it is nested too deeply")
            case {"list": list(children)}:
                return [self.node(child, depth + 1) for child in children]
            case {"tuple": list(children)}:
                return tuple(self.node(child, depth + 1) for child in children)
            case {"dict": list(pairs)} if all(
                type(p) is list and len(p) == 2 and type(p[0]) in VALUES for p in pairs
            ):
                if len(found := {key: self.node(child, depth + 1) for key, child in pairs}) == len(pairs):
                    return found
        raise ValueError(f"it has the node {node!r:.80}")

    def _leaf(self, name: str, notes: Any) -> Any:
        match notes:
            case {"kind": "pairs", "whole": whole}:
                self.unused[name] = _from_pairs(self.unused[name])
                return self._leaf(name, whole)
            case {"kind": "complex", "real": float(real), "imag": float(imag)}:
                return complex(real, imag)
            case None:
                return self.unused.pop(name)
            case {"kind": "value", "value": value} if type(value) in VALUES:
                return value
            case {"kind": "exact", "weak_type": bool(weak_type)} if self.unused[name].dtype in dtypes.ALL:
                return Exact(self.unused.pop(name), weak_type)
            case {"kind": "key"} if _holds_words(self.unused[name]):
                return Keys(self.unused.pop(name))
            case {"kind": "quantized", "dtype": str(dtype)} if all(
                type(notes[each]) is int for each in _SETTINGS
            ):
                parts: dict[str, Any] = {part: self.unused.pop(f"{name}.{part}") for part in _PARTS}
                if all(part.dtype in dtypes.ALL for part in parts.values()):
                    settings = {"dtype": _FLOATS[dtype], **{setting: notes[setting] for setting in _SETTINGS}}
                    types: dict[str, Any] = {key: ArrayType(x.shape, x.dtype) for key, x in parts.items()}
                    check_layout(QuantizedArray(**types, **settings))
                    return QuantizedArray(**parts, **settings)
        raise ValueError(f"{name!r:.120} does not suit its notes, {notes!r:.200}")
