"""Guard bytes and poison."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.runtime import programs as p
from vktrace.core.errors import DeviceError


@pytest.fixture
def guarded(open_device):
    return open_device(guard=True)


def test_correct_programs_pass(guarded):
    assert_array_equal(p.read(guarded.load(p.tripler())([p.words()])[0]), 3 * p.words())
    loop = p.in_place(p.count_up(p.argument(0), p.argument(1)), (64, 64), control_bytes=16)
    assert_array_equal(p.read(guarded.load(loop)([p.words(), p.words(start=9)])[0]), p.words(start=9))
    odd = np.arange(7, dtype=np.uint8)
    assert_array_equal(guarded.upload(odd).read(odd.shape, odd.dtype), odd)


@pytest.mark.parametrize(
    ("region", "message"),
    [
        (p.result(0, 63), "byte 252 of result 0"),
        (p.argument(0, 63), "byte 252 of argument 0"),
        (p.scratch(0, 63), "byte 252 of scratch segment 0"),
        (p.result(0, 63, start=-1), "byte -4 of result 0"),
    ],
)
def test_a_write_outside_an_array_is_caught(guarded, region, message):
    # The kernel writes 64 words, and a larger arena must not hide that.
    guarded.load(p.tripler(640))([p.words(640)])
    overrun = guarded.load(p.program([p.dispatch(p.INCREMENT, region)], [63], [63], scratch_segments=(252,)))
    with pytest.raises(DeviceError, match=f"{message}, which has 252 bytes.*increment"):
        overrun([p.words(63)])


def test_unwritten_scratch_and_results_read_as_nan(guarded):
    guarded.load(p.tripler())([p.words()])
    copy = p.dispatch(p.ADD, p.result(0), p.scratch(0), p.argument(0))
    careless = guarded.load(p.program([copy], [64], [64, 5], scratch_segments=(256,)))
    for result in careless([np.zeros(64, np.uint32)]):
        assert np.isnan(p.read(result).view(np.float32)).all()
