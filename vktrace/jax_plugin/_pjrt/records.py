"""The structs of records.h, as Python sees them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cffi

# A pointer to a C struct.
Record = Any

ffi: Any = cffi.FFI()
ffi.cdef(Path(__file__).with_name("records.h").read_text(encoding="utf-8"))

REVISION: int = ffi.typeof("enum Records").relements["REVISION"]
STATUS: dict[str, int] = ffi.typeof("enum Status").relements
_INTEGER_LIST, _NUMBER = 2, 3


def address_of(pointer: Record) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def integers_in(span: Record) -> list[int]:
    return list(ffi.unpack(ffi.cast("int64_t *", span.items), span.count)) if span.count else []


def bytes_in(span: Record) -> bytes:
    return ffi.buffer(ffi.cast("char *", span.items), span.count)[:] if span.count else b""


class Arena:
    """Makes C memory that lives as long as it does, since C pointers own nothing."""

    def __init__(self) -> None:
        self._held: list[Record] = []

    def new(self, ctype: str, contents: Any = None) -> Record:
        self._held.append(made := ffi.new(ctype, contents))
        return made

    def span(self, item: str, contents: Sequence[Any]) -> tuple[Record, int]:
        return self.new(f"{item}[]", contents), len(contents)

    def text(self, text: str) -> tuple[Record, int]:
        return self.span("char", text.encode())

    def named_values(self, values: Mapping[str, float | list[int]]) -> tuple[Record, int]:
        def fields(value: float | list[int]) -> dict[str, Any]:
            if isinstance(value, list):
                return {"kind": _INTEGER_LIST, "integers": self.new("int64_t[]", value), "count": len(value)}
            return {"kind": _NUMBER, "number": value, "count": 1}

        header = {"size": ffi.sizeof("NamedValue")}
        records = [{"header": header, "name": self.text(name), **fields(x)} for name, x in values.items()]
        return self.span("NamedValue", records)
