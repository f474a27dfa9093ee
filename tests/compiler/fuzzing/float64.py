"""Directed programs for the statements that only float64 reaches, in the form of those in rare.py."""

from vktrace.core.dtypes import FLOAT32, FLOAT64
from vktrace.ops.elementwise import convert
from vktrace.ops.reductions import reduce_sum


def _wide_sums(x):
    """The halves of each total are shuffled apart."""
    return convert(reduce_sum.over(convert(x, FLOAT64), [1]), FLOAT32)


PROGRAMS = [(_wide_sums, [(3, 200)], [FLOAT32], lambda target: target)]
