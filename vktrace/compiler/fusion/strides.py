"""What an offset says about the order in which memory is read."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from vktrace.compiler.fusion.access import Access, Survey, element
from vktrace.compiler.fusion.roots import Roots
from vktrace.compiler.index import Atom, Digit, Index
from vktrace.core.graph import Node
from vktrace.ops.reductions import Cumulative


def is_contiguous(offset: Index, name: str, step: int = 1) -> bool:
    """Whether adding `step` to the variable `name` mostly leads to the next element in memory."""

    def follows(atom: Atom) -> bool:
        if not isinstance(atom, Digit):
            return is_contiguous(atom.origin, name, step) if atom.origin else atom.name == name and step == 1
        if atom.divisor == 1:
            return is_contiguous(atom.base, name, step)
        return atom.divisor == step and str(atom.base) == name

    return any(abs(weight) == 1 and follows(atom) for atom, weight in offset.terms)


class Crossing(NamedTuple):
    """Elements seen as sheets of `lines` by `columns`, whose source holds each sheet transposed."""

    lines: int
    columns: int


def crossing(roots: Roots, node: Node, access: Access, size: int) -> Crossing | None:
    """How a formula or a running total of `size` elements reads a large array transposed, if it does."""

    def fastest_digits(offset: Index) -> Iterator[Digit]:
        for atom in (atom for atom, weight in offset.terms if abs(weight) == 1):
            if not isinstance(atom, Digit):
                yield from fastest_digits(atom.origin) if atom.origin else ()
            elif str(atom.base) == "element":
                yield atom
            elif atom.divisor == 1:
                yield from fastest_digits(atom.base)

    if isinstance(node.primitive, Cumulative):
        survey = Survey(roots)
        survey.element(node.inputs[0], element(size))
        reads = tuple(survey.reads)
    else:
        reads = access.reads
    found = (
        Crossing(digit.size, digit.divisor)
        for root, offset in reads
        if 4 * root.type.size >= size and not is_contiguous(offset, "element")
        for digit in fastest_digits(offset)
    )
    # With fewer lines or columns, the cache serves the plain order well enough.
    return min((each for each in found if min(each) >= 8 and size % math.prod(each) == 0), default=None)


def run_of_rows(access: Access, columns: int) -> int | None:
    """How many rows of a strided reduction are neighbours in memory, such as one line of an image."""

    def moduli(offset: Index) -> Iterator[int]:
        for atom, _ in offset.terms:
            if not isinstance(atom, Digit):
                yield from moduli(atom.origin) if atom.origin else ()
            elif atom.divisor == columns and atom.modulus and str(atom.base) == "element":
                yield atom.modulus

    return next(moduli(max(access.reads, key=lambda read: read.root.type.nbytes).offset), None)


def interleaved_rows(access: Access, columns: int, most: int) -> int:
    """How many rows of a reduction alternate in memory, as the coordinates of `[n, columns, 3]` do, or 1."""
    found = [each for _, offset in access.reads for each in _digits(offset)]
    has_near_columns = any(x.divisor == 1 and x.modulus == columns and abs(step) <= most for x, step in found)
    runs = [x.size for x, step in found if x.divisor == columns and step == 1 and x.size <= most]
    return max(runs) if runs and has_near_columns and access.size // columns % max(runs) == 0 else 1


def _digits(offset: Index) -> Iterator[tuple[Digit, int]]:
    """The digits of `element` in an offset, with their weights."""
    for atom, weight in offset.terms:
        if not isinstance(atom, Digit):
            yield from ((digit, weight * own) for digit, own in _digits(atom.origin or Index()))
        elif str(atom.base) == "element":
            yield atom, weight


def _is_shared_by_rows(offset: Index, columns: int) -> bool:
    """Whether more than eight neighbouring rows read the same elements."""
    digits = [digit for digit, _ in _digits(offset)]
    return bool(digits) and all(x.divisor * x.size <= columns or x.divisor > 8 * columns for x in digits)


def _lies_across(offset: Index, columns: int) -> bool:
    has_far_columns = any(x.divisor == 1 and abs(weight) > 8 for x, weight in _digits(offset))
    return has_far_columns and is_contiguous(offset, "element", columns)


def is_strided(access: Access, columns: int) -> bool:
    """Whether a reduction should give neighbouring invocations neighbouring rows, and not columns."""
    row = element(access.size) // columns
    reads = [read for read in access.reads if read.offset != row]
    if not reads:
        return False
    _, offset = max(reads, key=lambda read: read.root.type.nbytes)
    # Weights for all coordinates of a pair are read well either way, so the coordinates decide.
    if _is_shared_by_rows(offset, columns) and any(_lies_across(at, columns) for _, at in reads):
        return True
    # Sliding windows are contiguous both ways, but too short to share out.
    if is_contiguous(offset, "element", columns):
        return columns <= 64 or not is_contiguous(offset, "element")
    # So are windows that slide by more than one.
    return columns <= 32 and columns % 8 > 0 and run_of_rows(access, columns) is not None
