"""Symbolic positions in arrays, simplified so that chains of views cost no arithmetic.

An `Index` is a constant plus a weighted sum of atoms, and an atom is a variable of known range or a
digit, `base // divisor % modulus`, of another index. Ranges make most divisions vanish: with
`column < 8`, `(row * 8 + column) // 8` is just `row`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from vktrace.core.errors import UnsupportedError

_cached = functools.lru_cache(maxsize=1 << 15)


class Variable(NamedTuple):
    """A GLSL `uint` that is less than `size`."""

    name: str
    size: int
    # What it equals, except where that had to be moved into range.
    origin: Index | None = None

    def __str__(self) -> str:
        return self.name


class Digit(NamedTuple):
    base: Index
    divisor: int
    # None where the quotient needs no wrapping.
    modulus: int | None

    @property
    def size(self) -> int:
        return self.modulus or self.base.high // self.divisor + 1

    def __str__(self) -> str:
        text = str(self.base) if self.base.atom else f"({self.base})"
        text += f" / {self.divisor}u" if self.divisor > 1 else ""
        return text + (f" % {self.modulus}u" if self.modulus else "")


Atom = Variable | Digit
Terms = frozenset[tuple[Atom, int]]


class Index:
    __slots__ = ("_hash", "atom_count", "constant", "high", "low", "terms")

    def __init__(self, constant: int = 0, terms: Terms = frozenset()) -> None:
        self.constant, self.terms = constant, terms
        self._hash = hash((constant, terms))
        self.low = self.high = constant
        # As written out in GLSL, where each digit repeats its base.
        self.atom_count = len(terms)
        for atom, weight in terms:
            if isinstance(atom, Digit):
                self.atom_count += atom.base.atom_count
            if weight > 0:
                self.high += weight * (atom.size - 1)
            else:
                self.low += weight * (atom.size - 1)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.constant + other, self.terms) if other else self
        return _sum(self.constant + other.constant, [*self.terms, *other.terms])

    def __mul__(self, factor: int) -> Index:
        if factor == 1:
            return self
        terms = frozenset((atom, weight * factor) for atom, weight in self.terms if factor)
        return Index(self.constant * factor, terms)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Index:
        return self * -1

    def __sub__(self, other: Index | int) -> Index:
        return self + -other

    def __rsub__(self, other: int) -> Index:
        return -self + other

    def __floordiv__(self, divisor: int) -> Index:
        return _divmod(self, divisor)[0]

    def __mod__(self, divisor: int) -> Index:
        return _divmod(self, divisor)[1]

    @property
    def atom(self) -> Atom | None:
        """The atom that this index is, if it is no more than that."""
        if self.constant or len(self.terms) != 1:
            return None
        ((atom, weight),) = self.terms
        return atom if weight == 1 else None

    @property
    def variables(self) -> set[str]:
        names = (atom.base.variables if isinstance(atom, Digit) else {atom.name} for atom, _ in self.terms)
        return set().union(*names)

    @property
    def step(self) -> int:
        """The largest number that divides every weight, or 0 for a constant."""
        return math.gcd(*(weight for _, weight in self.terms))

    def substitute(self, replacements: dict[str, Index]) -> Index:
        total = Index(self.constant)
        for atom, weight in self.terms:
            if isinstance(atom, Variable):
                part = replacements.get(atom.name, _of(atom))
            else:
                part = atom.base.substitute(replacements) // atom.divisor
                part = part % atom.modulus if atom.modulus else part
            total += part * weight
        return total

    def __str__(self) -> str:
        """GLSL. A negative value wraps around, which makes it fail any test against an upper bound."""
        return _glsl(self)

    __repr__ = __str__


def variable(name: str, size: int, origin: Index | None = None) -> Index:
    return _of(Variable(name, size, origin))


def _of(atom: Atom) -> Index:
    return Index(0, frozenset({(atom, 1)})) if atom.size > 1 else Index()


@_cached
def _glsl(index: Index) -> str:
    if index.high >= 1 << 32:
        raise UnsupportedError(
            f"An intermediate result has positions up to {index.high:,}, and kernels count in 32 bits.",
            "work on it in pieces, for instance with `lax.map`.",
        )
    parts = sorted(((weight, str(atom)) for atom, weight in index.terms), reverse=True)
    parts += [(index.constant, "")] if index.constant or not parts else []
    text = ""
    for weight, atom in parts:
        product = f"{abs(weight)}u" if not atom else atom if abs(weight) == 1 else f"{atom} * {abs(weight)}u"
        text += f" - {product}" if weight < 0 else f" + {product}"
    return text[3:] if text.startswith(" + ") else "0u" + text


def _digit(base: Index, divisor: int, modulus: int | None) -> Index:
    inner = base.atom
    if isinstance(inner, Digit):
        if inner.modulus is None:
            return _digit(inner.base, inner.divisor * divisor, modulus)
        if inner.modulus % (divisor * (modulus or 1)) == 0:
            return _digit(inner.base, inner.divisor * divisor, modulus or inner.modulus // divisor)
    if modulus and base.high // divisor < modulus:
        modulus = None
    return base if divisor == 1 and modulus is None else _of(Digit(base, divisor, modulus))


def _sum(constant: int, terms: Iterable[tuple[Atom, int]]) -> Index:
    weights: dict[Atom, int] = {}
    for atom, weight in terms:
        weights[atom] = weights.get(atom, 0) + weight
    digits = [atom for atom, weight in weights.items() if weight and isinstance(atom, Digit)]
    # Neighbouring digits of one number join up again, as when a reshape undoes another.
    for low in digits:
        for high in digits:
            if (
                low.modulus
                and high.divisor == low.divisor * low.modulus
                and weights[high] == weights[low] * low.modulus
                and high.base == low.base
            ):
                joined = _digit(low.base, low.divisor, high.modulus and high.modulus * low.modulus)
                joined *= weights.pop(low)
                del weights[high]
                return _sum(constant + joined.constant, [*weights.items(), *joined.terms])
    return Index(constant, frozenset(term for term in weights.items() if term[1]))


def _split(index: Index, divisor: int) -> tuple[Index, Index]:
    """`(whole, rest)` such that `index = whole * divisor + rest`."""
    whole = frozenset((atom, weight // divisor) for atom, weight in index.terms if weight % divisor == 0)
    rest = frozenset(term for term in index.terms if term[1] % divisor)
    return Index(index.constant // divisor, whole), Index(index.constant % divisor, rest)


@_cached
def _divmod(index: Index, divisor: int) -> tuple[Index, Index]:
    """For an index whose value is never negative, whatever its bounds say."""
    whole, rest = _split(index, divisor)
    if rest.low < 0:
        whole, rest = Index(), index
    elif rest.high < divisor:
        return whole, rest
    # Small terms cannot carry into the quotient: (4 * t + 3) // 8 is t // 2.
    for factor in sorted(
        {math.gcd(weight, divisor) for _, weight in rest.terms} - {1, divisor}, reverse=True
    ):
        coarse, fine = _split(rest, factor)
        if fine.low >= 0 and fine.high < factor:
            quotient, remainder = _divmod(coarse, divisor // factor)
            return whole + quotient, remainder * factor + fine
    return whole + _digit(rest, divisor, None), _digit(rest, 1, divisor)


@_cached
def unravel(index: Index, shape: tuple[int, ...]) -> tuple[Index, ...]:
    """The position along each axis of the element at a flat, row-major index."""
    positions = []
    for length in reversed(shape[1:]):
        index, position = _divmod(index, length)
        positions.append(position)
    return (index if shape[0] > 1 else Index(), *reversed(positions)) if shape else ()


def ravel(positions: Sequence[Index], shape: Sequence[int]) -> Index:
    return _ravel(tuple(positions), tuple(shape))


@_cached
def _ravel(positions: tuple[Index, ...], shape: tuple[int, ...]) -> Index:
    constant, terms, stride = 0, [], 1
    for position, length in zip(reversed(positions), reversed(shape), strict=True):
        if length > 1:
            constant += position.constant * stride
            terms += [(atom, weight * stride) for atom, weight in position.terms]
            stride *= length
    return _sum(constant, terms)


def undo_permutation(forward: Index, source: Index, result: Index) -> Index | None:
    """If `forward` only reorders the digits of the variable `source`, the source that gives `result`."""
    digits = []
    for atom, weight in forward.terms:
        base, divisor = (atom.base, atom.divisor) if isinstance(atom, Digit) else (_of(atom), 1)
        if base != source:
            return None
        digits.append((weight, divisor, atom.size))
    for column in (0, 1):  # Both the weights and the divisors must form a mixed-radix system.
        expected = 1
        for digit in sorted(digits, key=lambda digit: digit[column]):
            if digit[column] != expected:
                return None
            expected *= digit[2]
        if expected != source.high + 1 or forward.constant:
            return None
    return sum((result // weight % size * divisor for weight, divisor, size in digits), Index())


class Stripe(NamedTuple):
    """The columns from `start` to `start + width` of rows that are `period` long."""

    period: int
    start: int
    width: int

    @staticmethod
    def of(offset: Index, source: Index, whole: int) -> Stripe | None:
        """The stripe of `whole` elements that `offset` runs through as `source` counts, if any."""
        size = source.high + 1
        width = next(
            (atom.divisor for atom, _ in offset.terms if isinstance(atom, Digit) and atom.divisor > 1), size
        )
        period, start = whole * width // size, offset.constant
        is_stripe = (
            offset == source // width * period + source % width + start and 0 <= start <= period - width
        )
        return Stripe(period, start, width) if is_stripe and whole * width == period * size else None
