"""Edits a shader compiler's SPIR-V, where GLSL cannot say what a driver needs to hear."""

import array
import itertools
from collections.abc import Iterator

_HEADER_WORDS = 5
# The header's word that is above every id.
_BOUND = 3
# Opcodes.
_NAME, _MEMBER_NAME, _IMPORT, _EXTENDED, _EXECUTION_MODE = 5, 6, 11, 12, 16
_FLOAT_TYPE, _VECTOR_TYPE, _LOAD, _DECORATE, _CONSTRUCT = 22, 23, 61, 71, 80
_CONVERT, _ADD, _SUBTRACT, _MULTIPLY, _VECTOR_TIMES_SCALAR = 115, 129, 131, 133, 142
# An execution mode, a decoration, and an instruction of GLSL.std.450.
_PRESERVE_NAN, _NO_CONTRACTION, _FMA = 4461, 42, 50

# An opcode, and then its operands.
Instruction = list[int]


def finished(spirv: bytes, source: str) -> bytes:
    """`spirv` with the edits that its source asks for, and without names."""
    if "#define PRESERVE_NAN_IN_FLOAT64" in source:
        spirv = with_nan_preserved_in_float64(spirv)
    if "#define THROUGH_METAL" in source:
        spirv = without_precise(with_products_rounded(spirv))
    return without_names(spirv)


def with_nan_preserved_in_float64(spirv: bytes) -> bytes:
    """Repeats the one request to preserve NaN, which may be for float16, for 32 and 64 bits."""
    words = array.array("I", spirv)
    for opcode, start, stop in _spans(words):
        if opcode == _EXECUTION_MODE and words[start + 2] == _PRESERVE_NAN:
            *request, asked = words[start:stop]
            added = (word for width in (32, 64) if width != asked for word in (*request, width))
            words[start:start] = array.array("I", added)
            break
    return words.tobytes()


def without_names(spirv: bytes) -> bytes:
    """A driver that translates to another language must then make up its own, which clash with nothing there.

    Otherwise a function named `bias`, ours or a user's, would meet `metal::bias`.
    """
    words = array.array("I", spirv)
    spans = itertools.dropwhile(lambda span: span[0] != _NAME, _spans(words))
    names = list(itertools.takewhile(lambda span: span[0] in (_NAME, _MEMBER_NAME), spans))
    if names:
        del words[names[0][1] : names[-1][2]]
    return words.tobytes()


def with_products_rounded(spirv: bytes) -> bytes:
    """Makes products `fma(x, y, -0)`, which is equal and cannot join a later sum.

    Any product might reach a `precise` sum, through a call. Only one that a plain sum takes at once is left.
    """
    header, module = _parse(spirv)
    precise = {each[1] for each in module if _is_precise_mark(each)}
    sums = (x for x in module if x[0] in (_ADD, _SUBTRACT) and x[2] not in precise)
    may_fuse = {operand for each in sums for operand in each[3:]} - precise
    minus_zero = next(x[1] for x in module if x[0] == _NAME and _text(x[2:]) == "vktrace_minus_zero")
    library = next(x[1] for x in module if x[0] == _IMPORT and _text(x[2:]) == "GLSL.std.450")
    widths = {x[1]: x[2] for x in module if x[0] == _FLOAT_TYPE}
    float32 = next(kind for kind, width in widths.items() if width == 32)
    # The type of a float's or a vector's elements, and their number.
    elements = {kind: (kind, 1) for kind in widths}
    elements |= {x[1]: (x[2], x[3]) for x in module if x[0] == _VECTOR_TYPE and x[2] in widths}
    ids = itertools.count(header[_BOUND])
    edited: list[Instruction] = []

    def emit(opcode: int, kind: int, *operands: int) -> int:
        edited.append([opcode, kind, result := next(ids), *operands])
        return result

    def spread(number: int, kind: int) -> int:
        return number if kind in widths else emit(_CONSTRUCT, kind, *[number] * elements[kind][1])

    for instruction in module:
        is_product = instruction[0] in (_MULTIPLY, _VECTOR_TIMES_SCALAR) and instruction[1] in elements
        if is_product and instruction[2] not in may_fuse:
            opcode, kind, result, x, y = instruction
            scalar, zero = elements[kind][0], emit(_LOAD, float32, minus_zero)
            zero = zero if scalar == float32 else emit(_CONVERT, scalar, zero)
            y = y if opcode == _MULTIPLY else spread(y, kind)
            instruction = [_EXTENDED, kind, result, library, _FMA, x, y, spread(zero, kind)]
        edited.append(instruction)
    header[_BOUND] = next(ids)
    return _assemble(header, edited)


def without_precise(spirv: bytes) -> bytes:
    """MoltenVK makes each `precise` operation an unoptimised call, and its products lose the sign of zero.

    Without fast math Metal reorders nothing, and can only fuse a product into a sum.
    """
    header, module = _parse(spirv)
    return _assemble(header, [each for each in module if not _is_precise_mark(each)])


def _is_precise_mark(instruction: Instruction) -> bool:
    return instruction[0] == _DECORATE and instruction[2] == _NO_CONTRACTION


def _spans(words: "array.array[int]") -> Iterator[tuple[int, int, int]]:
    """Each instruction's opcode, and where its words start and stop."""
    start = _HEADER_WORDS
    while start < len(words):
        length, opcode = divmod(words[start], 1 << 16)
        yield opcode, start, start + length
        start += length


def _parse(spirv: bytes) -> tuple[list[int], list[Instruction]]:
    words = array.array("I", spirv)
    module = [[opcode, *words[start + 1 : stop]] for opcode, start, stop in _spans(words)]
    return list(words[:_HEADER_WORDS]), module


def _assemble(header: list[int], module: list[Instruction]) -> bytes:
    words = array.array("I", header)
    for opcode, *operands in module:
        words.extend([len(operands) + 1 << 16 | opcode, *operands])
    return words.tobytes()


def _text(words: list[int]) -> str:
    return array.array("I", words).tobytes().partition(b"\0")[0].decode()
