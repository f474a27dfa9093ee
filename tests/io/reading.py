"""What a reader must do with any bytes at all."""

import tracemalloc

from hypothesis import strategies as st

from vktrace.core.errors import FileFormatError


def measured(reader, path):
    tracemalloc.start()
    try:
        outcome = reader(path)
    except FileFormatError as error:
        assert str(path) in str(error)
        outcome = error
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return outcome, peak


def attempt(reader, path, data, memory=2 << 20):
    """The reader's result, or else our error, which names the file. Either takes less than `memory` bytes."""
    path.write_bytes(data)
    outcome, peak = measured(reader, path)
    if peak >= memory:
        # The count covers the whole process, in which Python's own tables now and then grow by megabytes.
        # What a reader takes, it takes every time.
        outcome, peak = measured(reader, path)
    assert peak < memory, f"{peak:,} bytes"
    return outcome


def refusal(reader, path, data, **limits):
    outcome = attempt(reader, path, data, **limits)
    assert isinstance(outcome, FileFormatError)
    return str(outcome)


@st.composite
def damaged(draw, files):
    """One of `files`, with a few runs of bytes overwritten, inserted or removed."""
    data = bytearray(draw(files))
    for _ in range(draw(st.integers(0, 3))):
        start = draw(st.integers(0, len(data)))
        patch = draw(st.binary(max_size=8) | st.sampled_from([b"\xff" * 4, bytes(4)]))
        data[start : start + draw(st.sampled_from([len(patch), 0, 4, len(data)]))] = patch
    return bytes(data)
