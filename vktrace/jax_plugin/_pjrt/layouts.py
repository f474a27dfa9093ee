"""The orders in which an array's axes can lie in memory, as records that live as long as the process."""

from vktrace.jax_plugin._pjrt.records import Arena, Record

# NumPy's limit. Every array that JAX puts on a device or reads back passes through NumPy.
MAX_AXES = 64

_arena = Arena()
_records: dict[tuple[int, ...], Record] = {}


def layout_of(order: tuple[int, ...]) -> Record:
    """The one record for these axes, of which the last varies fastest. native.c compares their addresses."""
    if order in _records:
        return _records[order]
    fields = {
        "text": _arena.text("{" + ",".join(map(str, order[::-1])) + "}"),
        "minor_to_major": _arena.span("int64_t", order[::-1]),
        "is_row_major": list(order) == sorted(order),
    }
    return _records.setdefault(order, _arena.new("Layout *", fields))


def row_major_layouts() -> list[Record]:
    """By their number of axes."""
    return [layout_of(tuple(range(count))) for count in range(MAX_AXES + 1)]
