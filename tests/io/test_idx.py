"""The idx reader, on good files and on bad ones."""

import functools
import gzip
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.io.reading import attempt, damaged, refusal
from vktrace.io import load_idx

CODES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}


def header(*shape, code=0x08):
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)


def encode(array):
    return (
        header(*array.shape, code=CODES[array.dtype.name])
        + array.astype(array.dtype.newbyteorder(">")).tobytes()
    )


def zipped(data):
    return gzip.compress(data, compresslevel=1, mtime=0)


@pytest.mark.parametrize("wrap", [bytes, zipped])
@pytest.mark.parametrize("dtype", CODES)
def test_every_type_and_rank(tmp_path, rng, wrap, dtype):
    for shape in [(), (0, 3), (5,), (3, 28, 28), (1100, 1000)]:
        array = rng.integers(0, 127, shape).astype(dtype)
        (tmp_path / "data").write_bytes(wrap(encode(array)))
        np.testing.assert_array_equal(load_idx(tmp_path / "data"), array, strict=True)


FAULTS = {
    "cut off after 0 of the 4 bytes": b"",
    "magic number is 0x89504e47": b"\x89PNG\r\n",
    "magic number is 0x00000701": header(1, code=7),
    "33 axes": header(*[1] * 33),
    "bytes of its shape": header(2, 3)[:-1],
    "cut off after 5 of the 6 bytes": header(2, 3) + bytes(5),
    "cut off after 1 of the 200000000 bytes": header(200_000_000) + bytes(1),
    "goes on after": header(2, 3) + bytes(7),
    "(60000, 60000) is past max_bytes": header(60000, 60000),
    "4294967295) is past max_bytes": header(0, *[2**32 - 1] * 4),
    "damaged (Compressed file ended": zipped(header(6) + bytes(6))[:-9],
    "damaged (CRC check failed": zipped(header(6) + bytes(6))[:-8] + bytes(8),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, cause):
    assert cause in refusal(load_idx, tmp_path / "data", FAULTS[cause])


@pytest.mark.parametrize(("claim", "cause"), [(100, "goes on after"), (2**31, "past max_bytes")])
def test_a_gzip_bomb_is_not_unpacked(tmp_path, claim, cause):
    two_gibibytes = zipped(bytes(1 << 20)) * 2048
    assert cause in refusal(load_idx, tmp_path / "bomb", zipped(header(claim)) + two_gibibytes)


def test_max_bytes_is_the_largest_array_that_loads(tmp_path):
    data = encode(np.zeros(25, np.int32))
    assert "max_bytes=99" in refusal(functools.partial(load_idx, max_bytes=99), tmp_path / "data", data)
    assert load_idx(tmp_path / "data", max_bytes=100).shape == (25,)


ARRAYS = st.builds(np.ones, st.lists(st.integers(0, 4), max_size=3), st.sampled_from(list(CODES)))
FILES = ARRAYS.map(encode)


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(data=st.binary() | damaged(FILES) | damaged(FILES).map(zipped) | damaged(FILES.map(zipped)))
def test_any_bytes_give_their_array_or_our_error(tmp_path_factory, data):
    outcome = attempt(load_idx, tmp_path_factory.getbasetemp() / "fuzzed.idx", data, memory=4 << 20)
    if isinstance(outcome, np.ndarray):
        assert encode(outcome) == (gzip.decompress(data) if data[0] else data)
