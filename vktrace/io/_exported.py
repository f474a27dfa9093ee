"""`export` and `load`: a traced function in one file, which runs without its source.

The file is little-endian: the magic bytes, u32 format version, u32 CRC-32 of all that follows the header,
u64 length of the JSON, u64 length of the constants, then the JSON and the constants.
"""

import json
import os
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace.calls.jit import Jitted
from vktrace.core import tree
from vktrace.core.errors import ArgumentError, FileFormatError, ShapeError, UnsupportedError, VktraceError
from vktrace.core.files import FilePath, replacing
from vktrace.core.graph import Graph, remove_dead_nodes, uses
from vktrace.core.source import user_line
from vktrace.core.tensor import Tensor
from vktrace.core.tracing import trace_tree
from vktrace.io._graphs import MAX_NESTING, Decoder, Encoder, KernelRefusedError, require
from vktrace.io._operation_sets import OPERATION_SET, upgraded
from vktrace.transforms.host_calls import HOST_CALLS

MAGIC = b"\x89VKTRACE"
# The container. Format 2 added typed random keys to format 1, so one reader serves both.
VERSION = 2
MAX_JSON_BYTES = 64 << 20
_HEADER = struct.Struct("<8sIIQQ")


class Exported:
    """A function for one set of shapes and dtypes, as a graph that holds its constants.

    Call it like the original. It also works inside `jit` and `vmap`.
    """

    def __init__(self, graph: Graph, arguments: tree.Structure, results: tree.Structure) -> None:
        self.graph, self._arguments, self._results = graph, arguments, results

        def checked(*args: Tensor) -> Any:
            leaves, structure = tree.flatten(args)
            if structure != arguments:
                raise ArgumentError(f"The exported function takes {arguments}, but got {structure}.")
            for value, leaf in zip(graph.inputs, leaves, strict=True):
                if not leaf.type.matches(value.type):
                    raise ShapeError(f"The function was exported for {value}, but got {leaf.type}.")
            return results.unflatten(graph.apply(leaves))

        self._jitted = Jitted(checked)

    @property
    def in_shapes(self) -> Any:
        """The tuple of arguments, with a `ShapeDtypeStruct` for each array."""
        return self._arguments.unflatten(self.graph.input_types)

    def __call__(self, *args: Any) -> Any:
        return self._jitted(*args)

    def save(self, path: FilePath) -> None:
        """Write the function to a file. A failure leaves any old file as it was."""
        encoder = Encoder()
        contents = {
            "operation_set": OPERATION_SET,
            "graph": encoder.graph(self.graph),
            "arguments": _encode_structure(self._arguments),
            "results": _encode_structure(self._results),
        }
        text = json.dumps(contents, separators=(",", ":")).encode()
        if len(text) > MAX_JSON_BYTES:
            raise UnsupportedError("The graph is too long to export.", "write its loops with `lax.scan`.")
        parts = [np.ascontiguousarray(constant).reshape(-1).view(np.uint8) for constant in encoder.constants]
        checksum = zlib.crc32(text)
        for part in parts:
            checksum = zlib.crc32(part.data, checksum)
        with replacing(path) as file:
            file.write(_HEADER.pack(MAGIC, VERSION, checksum, len(text), sum(map(len, parts))) + text)
            file.writelines(part.data for part in parts)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, x)) for x in (self.graph.inputs, self.graph.output_types))
        return f"Exported({inputs}) -> ({outputs})"


def _encode_structure(structure: tree.Structure) -> Any:
    if structure.is_leaf():
        return "array"
    children = list(map(_encode_structure, structure.children()))
    if structure.type in (tuple, list):
        return {structure.type.__name__: children}
    if structure.type is dict and all(type(key) in (str, int) for key in structure.entries()):
        return {"dict": list(zip(structure.entries(), children, strict=True))}
    if structure.type is type(None):
        return None
    raise UnsupportedError(
        f"An exported function cannot take or return {structure}, because a file holds no classes.",
        "use tuples, lists and dicts with plain keys. Close over a model.",
    )


def _example(encoded: Any, depth: int = 0) -> Any:
    """A tree of the encoded structure."""
    require(depth < MAX_NESTING, f"it is nested more than {MAX_NESTING} deep")
    if encoded is None or encoded == "array":
        return encoded
    ((kind, children),) = encoded.items()
    if kind == "dict":
        return {key: _example(child, depth + 1) for key, child in children}
    return {"tuple": tuple, "list": list}[kind](_example(child, depth + 1) for child in children)


def export(f: Callable[..., Any], *args: Any) -> Exported:
    """Trace `f` for the shapes and dtypes of `args`, which may be `ShapeDtypeStruct`s.

    What `f` closes over, such as weights, becomes part of the result.

    >>> exported = vktrace.export(lambda x: x * 2, vktrace.ShapeDtypeStruct((3,), jnp.float32))
    """
    (graph, captured), results = trace_tree(f, args)
    if captured:
        raise ArgumentError("A function that closes over a traced value cannot be exported.")
    if uses(remove_dead_nodes(graph), HOST_CALLS):
        raise UnsupportedError(
            "A function with a `pure_callback` cannot be exported, because a file holds no Python.",
            "export the parts before and after the callback.",
        )
    if graph.has_effects:
        raise UnsupportedError("A function that prints or checks with `vktrace.debug` cannot be exported.")
    exported = Exported(remove_dead_nodes(graph), tree.flatten(args)[1], results)
    for structure in (exported._arguments, results):
        _encode_structure(structure)
    return exported


def is_exported(path: FilePath) -> bool:
    with open(path, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def load(path: FilePath, *, allow_kernels: bool = False) -> Exported:
    """Read a file that `Exported.save` wrote. No Python code is read from it.

    GLSL from `vktrace.kernel` is not confined to its arrays, so a file with any needs `allow_kernels`.
    """
    try:
        text, constants = _read(path)
        contents = json.loads(text)
        # Files of the first set do not name it.
        described = upgraded(contents["graph"], contents.get("operation_set", 1))
        graph = Decoder(constants, user_line(), allow_kernels).graph(described)
        arguments, results = (tree.flatten(_example(contents[key]))[1] for key in ("arguments", "results"))
        counts = arguments.num_leaves, results.num_leaves
        require(counts == (len(graph.inputs), len(graph.outputs)), "its signature does not fit its graph")
        require(arguments.type is tuple, "its arguments are not a tuple")
    except KernelRefusedError:
        raise
    except VktraceError as error:
        raise FileFormatError(f"Cannot load {os.fspath(path)}: {error.args[0].rstrip('.')}.") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise FileFormatError(
            f"Cannot load {os.fspath(path)}: its graph is malformed ({error!r:.100})."
        ) from None
    return Exported(graph, arguments, results)


def _read(path: FilePath) -> tuple[bytes, bytes]:
    with open(path, "rb") as file:
        header = file.read(_HEADER.size)
        require(header.startswith(MAGIC), "it is not an exported function")
        require(len(header) == _HEADER.size, "it is cut off")
        _, version, checksum, text_size, constants_size = _HEADER.unpack(header)
        require(
            1 <= version <= VERSION, f"it has format {version}, and this vktrace reads formats 1 to {VERSION}"
        )
        expected, size = _HEADER.size + text_size + constants_size, os.fstat(file.fileno()).st_size
        require(size == expected, f"it has {size:,} bytes but should have {expected:,}")
        require(text_size <= MAX_JSON_BYTES, f"its graph takes more than {MAX_JSON_BYTES:,} bytes")
        text, constants = file.read(text_size), file.read(constants_size)
    require(zlib.crc32(constants, zlib.crc32(text)) == checksum, "it is damaged, as its checksum shows")
    return text, constants
