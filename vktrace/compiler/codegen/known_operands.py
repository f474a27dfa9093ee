"""Cheaper GLSL for divisions and powers of which one operand is a literal. It keeps the same accuracy."""

import re
from collections.abc import Sequence

from vktrace.ops.elementwise import Elementwise, divide
from vktrace.ops.transcendental import power

_LITERAL = re.compile(r"\(?(-?\d[\d.e+-]*)\)?")
# Between its reciprocal and this, a divisor needs no scaling.
_LARGEST_PLAIN_DIVISOR = 2.0**60
# None rounds more than three times.
_POWERS = {
    -2.0: "np_divide(np_reciprocal({x}), {x})",
    -1.5: "np_divide(np_reciprocal(np_power_root({x})), np_absolute({x}))",
    -1.0: "np_reciprocal({x})",
    -0.5: "np_reciprocal(np_power_root({x}))",
    0.5: "np_power_root({x})",
    1.0: "{x}",
    1.5: "np_power_root({x}) * np_absolute({x})",
    2.0: "{x} * {x}",
    3.0: "{x} * {x} * {x}",
}


def _number(operand: str) -> float | None:
    found = _LITERAL.fullmatch(operand)
    return float(found[1]) if found else None


def cheaper_glsl(primitive: Elementwise, operands: Sequence[str]) -> str | None:
    """What may stand in for the primitive's GLSL for float32, if anything."""
    if primitive is power:
        return _POWERS.get(_number(operands[1]) or 0.0)
    if primitive is not divide:
        return None
    dividend, divisor = map(_number, operands)
    if divisor and 1 / _LARGEST_PLAIN_DIVISOR <= abs(divisor) <= _LARGEST_PLAIN_DIVISOR:
        return "np_divide_by_constant({x}, {y})"
    return "np_reciprocal({y})" if dividend == 1 else None
