"""What a value after a softmax's `exp` means, as a polynomial, so that all spellings of it compare equal.

With the powers E, their row totals T and a product G = cotangent @ v.T, the weights are E / T, and the
cotangent of the first product is scale * mask * (G * E / T - E * sum(G * E) / T**2). Differentiating a
softmax step by step, or by any of the usual rules for it, multiplies out to those two terms.
A cap multiplies them by 1 - tanh**2, and by the scale and the mask inside it.
Dropout is one more term D of masks and numbers. It multiplies the weights, and G wherever that stands.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.core.primitive import Primitive, constant
from vktrace.ops import elementwise as ew
from vktrace.ops.matmul import matmul_p
from vktrace.ops.reductions import reduce_sum
from vktrace.ops.transcendental import power
from vktrace.transforms.attention_pattern.softmax import Softmax, Step
from vktrace.transforms.attention_pattern.walks import Mismatch, Placed, require

# No spelling comes near these, and they bound the work on one that is something else.
MAX_TERMS, MAX_VALUES, MAX_EXPONENT = 32, 200, 4
_UNKNOWN = "its weights or their gradient are computed in an unknown way"


class Factor(NamedTuple):
    """An unknown of the polynomials. `detail` tells apart those of one kind."""

    kind: str
    detail: Hashable = None


# A product of factors, with their exponents, and a sum of such terms, with their coefficients.
Term = frozenset[tuple[Factor, int]]
Polynomial = dict[Term, int]

_NUMBERS = ("times", "over")
_SAME_FOR_ALL_KEYS = (*_NUMBERS, "sum")


class Dropout(NamedTuple):
    """What a term D stands for."""

    # Each condition, with the value of it that keeps a weight.
    masks: list[tuple[Placed, bool]]
    # Values that hold one number, each with the primitive that applies it to the weights.
    numbers: list[tuple[Primitive, Value]]
    # Whether the masks replace weights by 0. Otherwise they multiply them.
    selects: bool


def _single(factor: Factor, exponent: int = 1) -> Polynomial:
    return {frozenset({(factor, exponent)}): 1}


def _collected(terms: Iterable[tuple[Term, int]]) -> Polynomial:
    totals = Counter[Term]()
    for term, coefficient in terms:
        totals[term] += coefficient
    require(len(totals) <= MAX_TERMS, _UNKNOWN)
    return {term: coefficient for term, coefficient in totals.items() if coefficient}


def _plus(a: Polynomial, b: Polynomial, sign: int = 1) -> Polynomial:
    return _collected([*a.items(), *((term, sign * coefficient) for term, coefficient in b.items())])


def _merged(a: Term, b: Term) -> Term:
    exponents = Counter(dict(a))
    exponents.update(dict(b))
    # A mask that is applied twice hides no more.
    return frozenset((x, 1 if x.kind == "mask" else n) for x, n in exponents.items() if n)


def _times(first: Polynomial, *others: Polynomial) -> Polynomial:
    for other in others:
        first = _collected((_merged(a, b), m * n) for a, m in first.items() for b, n in other.items())
    return first


def _of_kinds(term: Term, *kinds: str) -> Term:
    return frozenset(each for each in term if each[0].kind in kinds)


def _row_sum(x: Polynomial) -> Polynomial:
    def summed(term: Term) -> Term:
        outside = _of_kinds(term, *_SAME_FOR_ALL_KEYS)
        return _merged(outside, frozenset({(Factor("sum", term - outside), 1)}))

    return _collected((summed(term), coefficient) for term, coefficient in x.items())


_ONE: Polynomial = {frozenset(): 1}
_POWERS, _TANH = _single(Factor("powers")), _single(Factor("tanh"))
# Which scores equal their peak. The derivative of a peak is made of these, and cancels.
_TIES = _single(Factor("ties"))
# Both sums are at least 1. Nothing else may cancel with its reciprocal, because it might be 0.
_NEVER_ZERO = {factor for x in (_POWERS, _TIES) for term in _row_sum(x) for factor, _ in term}


def _reciprocal(x: Polynomial) -> Polynomial:
    require(len(x) == 1, _UNKNOWN)
    ((term, coefficient),) = x.items()
    is_invertible = all(each.kind in ("times", "choice") or each in _NEVER_ZERO for each, _ in term)
    require(abs(coefficient) == 1 and is_invertible, _UNKNOWN)
    inverted = ((Factor("over", each.detail), n) if each.kind == "times" else (each, -n) for each, n in term)
    return {frozenset(inverted): coefficient}


_PER_TOTAL = _reciprocal(_row_sum(_POWERS))
_WEIGHTS = _times(_POWERS, _PER_TOTAL)
_TANH_SLOPE = _plus(_ONE, _times(_TANH, _TANH), -1)


def _dropout_within(gradient: Polynomial, steps: Polynomial) -> Term:
    """The only D that `gradient` could have: the masks in its sums, and the numbers that its `steps` lack."""
    sums = [factor.detail for term in gradient for factor, _ in _of_kinds(term, "sum")]
    masks = frozenset().union(*(_of_kinds(cast(Term, summed), "mask") for summed in sums))
    own, others = (Counter(dict(_of_kinds(next(iter(x), frozenset()), *_NUMBERS))) for x in (gradient, steps))
    return masks | frozenset((own - others).items())


class Algebra:
    """The meanings of the values around one softmax. Its methods raise `Mismatch` for any other value."""

    def __init__(self, softmax: Softmax) -> None:
        self._softmax = softmax
        self._meanings: dict[Placed, Polynomial] = {}
        self._visits = 0
        # For each product that may be a G, its cotangent and its v.
        self._products: dict[Factor, tuple[Placed, Placed]] = {}
        # D, once a product has shown it. It is empty without dropout.
        self._dropout: Term | None = None
        # In the order in which they were met: the masks, and each number as the program rounds it.
        self._masks: dict[Factor, tuple[Placed, bool]] = {}
        self._numbers: dict[Hashable, Value] = {}
        self._selecting: set[Factor] = set()

    def are_weights(self, x: Placed) -> bool:
        meaning = self._meaning(x)
        dropout = _of_kinds(next(iter(meaning), frozenset()), "mask", *_NUMBERS)
        return meaning == _times(_WEIGHTS, {dropout: 1}) and self._agrees_on(dropout)

    def _agrees_on(self, dropout: Term) -> bool:
        if dropout and not _of_kinds(dropout, "mask"):
            return False
        self._dropout = dropout if self._dropout is None else self._dropout
        return dropout == self._dropout

    def dropout(self) -> Dropout | None:
        """That of all the products which have been asked about."""
        if not self._dropout:
            return None
        exponents = dict(self._dropout)
        masks = [factor for factor in self._masks if factor in exponents]
        selects = {factor in self._selecting for factor in masks}
        require(len(selects) == 1, "one mask selects among its weights, and another multiplies them")
        numbers: list[tuple[Primitive, Value]] = [
            (primitive, value)
            for detail, value in self._numbers.items()
            for kind, primitive in zip(_NUMBERS, (ew.multiply, ew.divide), strict=True)
            for _ in range(exponents.get(Factor(kind, detail), 0))
        ]
        return Dropout([self._masks[factor] for factor in masks], numbers, selects.pop())

    def differentiated(self, x: Placed) -> tuple[Placed, Placed]:
        """The cotangent of the result, and v, if `x` is the cotangent of the first product."""
        softmax, meaning = self._softmax, self._meaning(x)
        steps = [
            *map(self._slope, (*softmax.steps, *softmax.inner_steps)),
            _TANH_SLOPE if softmax.tanh else _ONE,
        ]
        for product, operands in self._products.items():
            dropout = _dropout_within(meaning, _times(*steps))
            slopes = _times(_single(product), {dropout: 1})
            expected = _times(_WEIGHTS, _plus(slopes, _row_sum(_times(_WEIGHTS, slopes)), -1), *steps)
            if meaning == expected and self._agrees_on(dropout):
                return operands
        raise Mismatch(_UNKNOWN)

    def _slope(self, step: Step) -> Polynomial:
        if step.condition is not None:
            return self._mask(step.condition, step.keeps)
        if step.primitive not in (ew.multiply, ew.divide):
            return _ONE
        factor = self._meaning(step.other)
        return factor if step.primitive is ew.multiply else _reciprocal(factor)

    def _meaning(self, x: Placed) -> Polynomial:
        given, x = x.value, self._softmax.bare(x)
        if x.value.type.size == 1:
            number = self._number(x)
            self._numbers.setdefault(x.value if number is None else number, given)
        if x not in self._meanings:
            self._visits += 1
            require(self._visits <= MAX_VALUES, _UNKNOWN)
            self._meanings[x] = self._find_meaning(x, self._softmax.producers.get(x.value))
        return self._meanings[x]

    def _find_meaning(self, x: Placed, node: Node | None) -> Polynomial:
        softmax = self._softmax
        if x == softmax.powers:
            return _POWERS
        if x == softmax.tanh:
            return _TANH
        if node and node.primitive is reduce_sum and node.inputs[0].type.size == softmax.size:
            return _row_sum(self._meaning(softmax.folded(x, node)))
        if x.value.type.size == 1:
            number = self._number(x)
            factor = Factor("times", x.value if number is None else number)
            return {frozenset(): int(number)} if number in (1, -1) else _single(factor)
        if node is None:
            raise Mismatch(_UNKNOWN)
        if node.primitive is matmul_p:
            return self._product(x, node)
        if node.primitive is ew.convert_p:
            return self._indicator(x.beneath(node))
        operands = [x.beneath(node, number) for number in range(len(node.inputs))]
        return self._arithmetic(node, operands)

    def _arithmetic(self, node: Node, operands: list[Placed]) -> Polynomial:
        primitive = node.primitive
        if primitive is ew.select:
            return self._selection(*operands)
        if primitive is power:
            return self._power(*operands)
        if primitive is ew.negative:
            return _plus({}, self._meaning(operands[0]), -1)
        require(primitive in (ew.add, ew.subtract, ew.multiply, ew.divide), _UNKNOWN)
        a, b = map(self._meaning, operands)
        if primitive in (ew.add, ew.subtract):
            return _plus(a, b, 1 if primitive is ew.add else -1)
        return _times(a, b if primitive is ew.multiply else _reciprocal(b))

    def _selection(self, condition: Placed, first: Placed, second: Placed) -> Polynomial:
        numbers = self._number(first), self._number(second)
        if 0 in numbers:
            keeps = numbers[1] == 0
            mask, kept = self._mask(condition, keeps), self._meaning(first if keeps else second)
            # Any other selection is followed by arithmetic with the total, and so keeps a NaN.
            if self._dropout is None and len(kept) == 1 and _of_kinds(next(iter(kept)), "sum", "product"):
                self._selecting.update(factor for term in mask for factor, _ in term)
            return _times(mask, kept)
        # The derivative of `maximum` shares itself out by such choices. They are finite, so 0 times one is 0.
        require(self._is_finite(first) and self._is_finite(second), _UNKNOWN)
        kind = "nested choice" if None in numbers else "choice"  # Only the plain kind is never 0.
        return _single(Factor(kind, tuple(map(self._softmax.bare, (condition, first, second)))))

    def _is_finite(self, x: Placed, depth: int = 2) -> bool:
        """Whether it is a finite number, or a choice among such."""
        x = self._softmax.bare(x)
        node = self._softmax.producers.get(x.value)
        if depth and node and node.primitive is ew.select:
            return all(self._is_finite(x.beneath(node, number), depth - 1) for number in (1, 2))
        return (number := self._number(x)) is not None and math.isfinite(number)

    def _power(self, base: Placed, exponent: Placed) -> Polynomial:
        count, meaning = self._number(exponent), self._meaning(base)
        require(count in range(-MAX_EXPONENT, MAX_EXPONENT + 1), _UNKNOWN)
        return _times(_ONE, *[_reciprocal(meaning) if count < 0 else meaning] * abs(int(count)))

    def _number(self, x: Placed) -> Any:
        """The number that `x` is, if it is a constant one."""
        node = self._softmax.producers.get(self._softmax.bare(x).value)
        data = node.params["value"].data if node and node.primitive is constant else None
        return data.item() if isinstance(data, np.ndarray) and data.size == 1 else None

    def _mask(self, condition: Placed, keeps: bool) -> Polynomial:
        detail = self._softmax.bare(condition), keeps
        self._masks[Factor("mask", detail)] = detail
        return _single(Factor("mask", detail))

    def _product(self, x: Placed, node: Node) -> Polynomial:
        operands = self._softmax.factors(x, node)
        factor = Factor("product", tuple(map(self._softmax.identity, operands)))
        self._products.setdefault(factor, operands)
        return _single(factor)

    def _indicator(self, x: Placed) -> Polynomial:
        """Of a condition that is cast to 0 or 1."""
        softmax, x = self._softmax, self._softmax.bare(x)
        node = softmax.producers.get(x.value)
        if node and node.primitive is ew.convert_p and x.value.type.dtype != dtypes.BOOL:
            return self._indicator(x.beneath(node))
        require(x.value.type.dtype == dtypes.BOOL, _UNKNOWN)
        is_equality = node and node.primitive is ew.equal
        compared = (
            {softmax.bare(x.beneath(node, number)) for number in (0, 1)} if node and is_equality else None
        )
        return _TIES if compared == {softmax.scores, softmax.peak} else self._mask(x, True)
