"""NumPy's .npz format: a zip archive of .npy files. Nothing in it is ever unpickled."""

import contextlib
import functools
import os
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from vktrace.core.dtypes import BFLOAT16
from vktrace.core.errors import ArgumentError, FileFormatError
from vktrace.io import _stored
from vktrace.io._stored import Contents, Stored

_DESCRIPTION, _SUFFIX = "vktrace.json", ".npy"
# NumPy writes bfloat16 as two untyped bytes, and JAX reads those as bfloat16 too.
_UNTYPED_PAIR = np.dtype("V2")
# The most that each of NumPy's two methods can shrink data by. A larger claim is not worth memory.
_MAX_RATIOS = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}
# What zipfile, zlib and NumPy's parser of Python literals raise for bytes that make no sense.
_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    SyntaxError,
    EOFError,
    ValueError,
    TypeError,
    RuntimeError,
    OverflowError,
)


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


@contextlib.contextmanager
def _reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except FileFormatError:
        raise
    except _DAMAGE as error:
        raise FileFormatError(f"{path} is cut off or damaged: {error!s:.200}.") from None


def read(file: IO[bytes], path: Path) -> Contents:
    size, description = os.fstat(file.fileno()).st_size, None
    tensors: dict[str, Stored] = {}
    with _reporting_damage(path):
        archive = zipfile.ZipFile(file)
        names = archive.namelist()
        if any(name.endswith("data.pkl") for name in names):
            raise FileFormatError(
                f"{path} is a PyTorch checkpoint, which is a pickle and can run code. "
                "Convert it with `safetensors.torch.save_file`."
            )
        if others := [name for name in names if not name.endswith(_SUFFIX) and name != _DESCRIPTION]:
            raise FileFormatError(
                f"{path} is a zip archive, but no .npz file: it holds {_stored.listed(others)}."
            )
        if len(set(names)) < len(names):
            raise ValueError("a name appears twice")
        for member in archive.infolist():
            most = min(member.compress_size, size) * _MAX_RATIOS.get(member.compress_type, -1)
            if member.file_size > most or not 0 <= member.header_offset < size or member.comment:
                raise ValueError(f"the entry for {member.filename!r} is not one that NumPy writes")
            if member.filename == _DESCRIPTION:
                description = archive.read(member).decode()
            else:
                tensors[member.filename.removesuffix(_SUFFIX)] = _member(archive, member, path)
    return Contents(tensors, description)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> Stored:
    what = f"{member.filename.removesuffix(_SUFFIX)!r:.120} in {path}"
    with archive.open(member) as file, warnings.catch_warnings(action="ignore"):
        if (read_header := _HEADER_READERS.get(npy.read_magic(file))) is None:
            raise FileFormatError(f"{what} is in a version of the .npy format that is not for plain numbers.")
        shape, is_fortran, dtype = read_header(file)
        start = file.tell()
    dtype = BFLOAT16 if dtype == _UNTYPED_PAIR else dtype
    is_real = dtype == BFLOAT16 or (dtype.kind in "biuf" and dtype.itemsize <= 8)
    if not is_real and not (dtype.kind in f"c{_stored.HOST_KINDS}" and dtype.itemsize):
        kind = "pickled Python objects" if dtype.hasobject else f"the dtype {dtype}"
        raise FileFormatError(f"{what} has {kind}. Only booleans, numbers, strings and dates can be read.")
    fetch = functools.partial(_fetch, archive, member, start, shape, is_fortran, dtype, path)
    tensor = Stored(shape, dtype if dtype.isnative else dtype.newbyteorder("="), fetch)
    if not _stored.is_shape(shape) or start + tensor.nbytes != member.file_size:
        raise FileFormatError(f"{what} is cut off or damaged: its size does not suit the shape {shape}.")
    return tensor


def _fetch(
    archive: zipfile.ZipFile,
    member: zipfile.ZipInfo,
    start: int,
    shape: tuple[int, ...],
    is_fortran: bool,
    dtype: np.dtype,
    path: Path,
) -> np.ndarray:
    with _reporting_damage(path), archive.open(member) as file:
        file.read(start)  # Seeking would turn the checksum off.
        data = _stored.read_array(file, shape[::-1] if is_fortran else shape, dtype, str(path))
    return data.T if is_fortran else data


def write(file: IO[bytes], contents: Contents) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, tensor in contents.tensors.items():
            # Its date is fixed, so equal trees give equal files.
            member = zipfile.ZipInfo(name + _SUFFIX)
            if member.filename != name + _SUFFIX:
                raise ArgumentError(f"A zip archive cannot hold the name {name!r}.", "save as .safetensors.")
            dtype = _UNTYPED_PAIR if tensor.dtype == BFLOAT16 else tensor.dtype
            with archive.open(member, "w", force_zip64=True) as inner:
                npy.write_array_header_1_0(
                    inner, {"descr": dtype.str, "fortran_order": False, "shape": tensor.shape}
                )
                _stored.write_array(inner, tensor)
        if contents.description:
            archive.writestr(zipfile.ZipInfo(_DESCRIPTION), contents.description)
