"""Arithmetic on sizes, for dividing work among workgroups and invocations."""

from vktrace.compiler.target import Target

# lavapipe 22 ends an invocation's loops after 65,535 iterations in all. These bounds keep well below that.
MAX_ITERATIONS = 60_000
MAX_ROW_LENGTH = 1 << 19
MAX_STRIDED_ROW_LENGTH = 1 << 14
MAX_DEPTH = 1 << 16
# Drivers may compute an element's byte offset in 32 bits.
MAX_ARRAY_BYTES = 1 << 32
MAX_ARRAY_SIZE = 1 << 31


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def power_of_two_above(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()


def dividing_width(count: int, most: int) -> int:
    """The largest power of two, up to `most`, that divides `count`."""
    return min(count & -count, most)


def workgroup_size(target: Target, wanted: int | None = None) -> int:
    """`wanted` or the usual size, which is whole subgroups, as far as the device and its model allow."""
    allowed = min(1 << target.max_invocations.bit_length() - 1, target.model.largest_workgroup)
    return min(wanted or max(target.model.usual_workgroup, target.subgroup_size or 1), allowed)


def split_length(length: int, wanted: int, multiple: int) -> tuple[int, int]:
    """About `wanted` parts and their common length, chosen to divide evenly if something close does."""
    if wanted <= 1:
        return 1, length
    for parts in sorted(range(max(2, wanted * 3 // 4), wanted * 3 // 2 + 1), key=lambda n: abs(n - wanted)):
        if length % (parts * multiple) == 0:
            return parts, length // parts
    each = round_up(ceil_div(length, wanted), multiple)
    return ceil_div(length, each), each
