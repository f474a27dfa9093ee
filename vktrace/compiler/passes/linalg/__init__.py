"""Matrix decompositions."""

from vktrace.core.primitive import Primitive, Rule

ALGORITHMS: dict[Primitive, Rule] = {}
