"""`Template`, a kind of kernel together with all that the compiler's stages need to know of it."""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from vktrace.compiler.index import Index
from vktrace.compiler.target import Target
from vktrace.core.graph import Node
from vktrace.core.primitive import Primitive, Rule

# A primitive, or a family of them such as `Reduction`.
Kind = Primitive | type[Primitive]

_TEMPLATES: dict[Kind, list[Template]] = defaultdict(list)
_cost = operator.attrgetter("cost")


class Operands(enum.Enum):
    """What a kernel can read."""

    ARRAYS = "only whole arrays in memory"
    VIEWS = "arrays through views and widening casts, which cost nothing however often they are read"
    VIEWS_AND_CASTS = "arrays through views and any casts"
    FORMULAS = "any formula, since it reads each element about once"


class Epilogues(enum.Enum):
    """What a kernel can do to its first result as it stores that."""

    NONE = "nothing"
    VIEWS = "store it in another order"
    FORMULAS = "any formula of the element in hand, stored in any order"


class Shared(NamedTuple):
    """An array in a workgroup's shared memory, with the GLSL type of its elements and their size."""

    name: str
    type: str
    itemsize: int
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return f"shared {self.type} {self.name}{''.join(f'[{length}]' for length in self.shape)};"


def bytes_of(arrays: Sequence[Shared]) -> int:
    return sum(array.itemsize * math.prod(array.shape) for array in arrays)


@dataclass(frozen=True, eq=False, repr=False)
class Template:
    """Making one offers it to the compiler. Of those for a primitive, the cheapest that fits is taken.

    A *problem* is all that the choice depends on, and a *plan* one way to divide the work, such as a tile.
    """

    # Its kernels' name. Their GLSL is the file `name`.comp under kernels/, unless `glsl` has the text.
    name: str
    primitives: tuple[Kind, ...]
    # (shader, node, plan) -> a `Launch`, or the reason why the next choice must be taken.
    write: Rule
    glsl: str | None = None

    # (node, the orders in which its results are stored) -> a problem, which is hashable.
    describe: Rule = lambda node, orders: None
    # (problem, target) -> the plans that the device can run, shared memory aside. With none it declines.
    plans: Rule = lambda problem, target: [None]
    # (problem, plan, target) -> its `Shared` arrays. They fill the slot `shared`, and decide what fits.
    shared: Rule = lambda problem, plan, target: ()
    # (problem, plan, target) -> a time, or any other figure by which choices compare.
    cost: Rule = lambda problem, plan, target: 0.0
    # Whether `tune=True` times its plans.
    is_tuned: bool = False

    operands: Operands = Operands.ARRAYS
    # (roots, node) -> None. It makes roots of any further operands that it would read badly.
    store_operands: Rule | None = None
    epilogues: Epilogues = Epilogues.NONE
    # An epilogue may read so many of its first results, which then have one shape.
    results_in_hand: int = 1
    # (node, member) -> the reason why it cannot take this particular epilogue, or None.
    why_not_epilogue: Rule | None = None
    # (node) -> the results after the first that it stores only if something reads them.
    optional_results: Rule = lambda node: ()
    # Whether each workgroup can compute a small reduction first; see fusion/leads.py.
    takes_lead: bool = False

    def __post_init__(self) -> None:
        for kind in self.primitives:
            _TEMPLATES[kind].append(self)
        _all_choices.cache_clear()

    def __repr__(self) -> str:
        return self.name


class Choice(NamedTuple):
    template: Template
    problem: Any
    plan: Any
    cost: float = 0.0
    # Why the device cannot run it.
    obstacle: str | None = None


def _templates_of(primitive: Primitive) -> list[Template]:
    return [*_TEMPLATES.get(primitive, ()), *_TEMPLATES.get(type(primitive), ())]


def _choice(template: Template, problem: Hashable, plan: Any, target: Target) -> Choice:
    needed, limit = bytes_of(template.shared(problem, plan, target)), target.shared_bytes
    obstacle = f"it needs {needed:,} bytes of shared memory, of {limit:,}" if needed > limit else None
    if template.name in target.faulty_templates:
        obstacle = "the driver failed its check"
    return Choice(template, problem, plan, template.cost(problem, plan, target), obstacle)


@functools.lru_cache(maxsize=4096)
def _all_choices(primitive: Primitive, describe: Rule, problem: Hashable, target: Target) -> list[Choice]:
    found = (
        _choice(template, problem, plan, target)
        for template in _templates_of(primitive)
        if template.describe is describe
        for plan in template.plans(problem, target)
    )
    return sorted(found, key=_cost)


def plans_for(primitive: Primitive, describe: Rule, problem: Hashable, target: Target) -> list[Any]:
    """The plans that fit, best first, of the templates that `describe` the primitive's problems so."""
    return [
        choice.plan for choice in _all_choices(primitive, describe, problem, target) if not choice.obstacle
    ]


def choices_for(node: Node, target: Target, orders: Sequence[Index] = ()) -> list[Choice]:
    """Best first, fitting or not. `orders` has the place of `element` in each array that is stored."""
    ways = dict.fromkeys(template.describe for template in _templates_of(node.primitive))
    found = (_all_choices(node.primitive, describe, describe(node, orders), target) for describe in ways)
    return sorted(itertools.chain(*found), key=_cost)


def template_for(node: Node, target: Target) -> Template | None:
    return next((choice.template for choice in choices_for(node, target) if not choice.obstacle), None)
