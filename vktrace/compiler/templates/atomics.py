"""The template for scatters whose updates may meet. It combines what it can, before the atomics."""

from typing import NamedTuple

import numpy as np

from vktrace.compiler import sizes
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.index import variable
from vktrace.compiler.target import Target
from vktrace.compiler.template import Operands, Shared, Template
from vktrace.core import dtypes
from vktrace.core.graph import Node
from vktrace.ops import indexing

# An invocation's loops stay short, for the watchdog and for lavapipe.
MAX_TURNS = 32
# A workgroup's updates must outnumber the places that it clears and hands on by this factor.
UPDATES_PER_COLLECTED_PLACE = 2
MAX_SPREAD = 2


class Problem(NamedTuple):
    mode: str
    dtype: np.dtype
    places: int
    rows: int
    columns: int


class Plan(NamedTuple):
    """See scatter.comp."""

    threads: int
    turns: int
    run: int
    spread: int
    copies: int = 0
    slots: int = 0


def _describe(node: Node, orders: object) -> Problem:
    x, updates, _ = (value.type for value in node.inputs)
    return Problem(node.params["mode"], x.dtype, x.shape[0], *updates.shape)


def _plan(problem: Problem, target: Target) -> Plan:
    model, threads = target.model, sizes.workgroup_size(target)
    size, updates = problem.places * problem.columns, problem.rows * problem.columns
    # Many loads in flight hide the wait for memory, but not at the price of idle cores.
    each = sizes.power_of_two_above(sizes.ceil_div(updates, target.cores * model.invocations_per_core))
    run = min(each, model.scattered_run, sizes.power_of_two_above(problem.rows))
    spread = sizes.dividing_width(problem.columns, min(each // run, MAX_SPREAD))
    spread = spread if problem.columns >= spread * model.lanes else 1
    in_turn = threads * run * spread
    turns = min(MAX_TURNS, sizes.ceil_div(updates, in_turn * target.cores * model.folding_groups_per_core))

    room = target.shared_bytes // 4
    repaying = sizes.ceil_div(UPDATES_PER_COLLECTED_PLACE * size, in_turn)
    if (
        size <= room
        and repaying <= MAX_TURNS
        and (repaying == 1 or 2 * updates >= repaying * in_turn * target.cores)
    ):
        turns = max(turns, repaying)
        spare = min(room, model.collected_places, turns * in_turn // UPDATES_PER_COLLECTED_PLACE) // size
        copies = min(sizes.power_of_two_above(spare + 1) // 2, model.lanes // problem.columns)
        return Plan(threads, turns, run, spread, copies=max(copies, 1))
    if updates <= model.small_size:
        return Plan(threads, 1, run, spread)
    slots = sizes.power_of_two_above(turns * in_turn // UPDATES_PER_COLLECTED_PLACE)
    return Plan(threads, turns, run, spread, slots=min(slots, model.collected_places, room // 2))


def _method(problem: Problem, target: Target) -> str:
    if problem.mode == "multiply":
        return "COMPARE_AND_SWAP"
    if problem.dtype in dtypes.INTEGERS:
        return "INTEGER_ATOMIC"
    return (
        "COMPARE_AND_SWAP"
        if problem.mode == "add" and not target.float_atomics
        else f"FLOAT_{problem.mode.upper()}"
    )


def _identity_bits(problem: Problem) -> int:
    lowest, highest = dtypes.extremes(problem.dtype)
    # Adding -0 leaves both zeros as they are.
    identity = {"add": -0.0, "multiply": 1, "maximum": lowest, "minimum": highest}[problem.mode]
    return int(np.array(identity).astype(problem.dtype).view(np.uint32))


def _shared(problem: Problem, plan: Plan, target: Target) -> list[Shared]:
    dtype = problem.dtype if _method(problem, target) == "INTEGER_ATOMIC" else dtypes.UINT32
    if plan.slots:
        return [
            shared_array("collected", dtype, plan.slots),
            shared_array("owners", dtypes.UINT32, plan.slots),
        ]
    return (
        [shared_array("collected", dtype, plan.copies * problem.places * problem.columns)]
        if plan.copies
        else []
    )


def _load(shader: Shader, node: Node, problem: Problem, plan: Plan, items: int) -> str:
    (_, updates, places), block = node.inputs, Block(shader)
    item, width = variable("item", items), problem.columns // plan.spread
    for number in range(plan.run):
        conditions: list[str] = []
        row = block.confine(item // width * plan.run + number, problem.rows, conditions)
        place = block.let("uint", f"uint({block.element(places, row)})")
        is_inside = " && ".join([*conditions, f"{place} < {problem.places}u"])
        block.lines.append(f"rows[{number}] = {is_inside} ? {place} : NOWHERE;")
        for part in range(plan.spread):
            update = block.element(updates, row * problem.columns + item % width + part * width)
            block.lines.append(f"updates[{number}][{part}] = {update};")
    return block.text()


def _write(shader: Shader, node: Node, plan: Plan) -> Launch:
    problem, target = shader.choice.problem, shader.target
    dtype, combine, width = (
        problem.dtype,
        indexing.SCATTER_MODES[problem.mode],
        problem.columns // plan.spread,
    )
    assert combine is not None
    items = sizes.ceil_div(problem.rows, plan.run) * width
    # Lanes have the same column at distances that are powers of two.
    lanes = target.subgroup_size or 0
    shuffles = plan.spread == 1 and width < lanes and lanes % width == 0 and plan.threads % lanes == 0
    return shader.launch(
        sizes.ceil_div(items, plan.threads * plan.turns),
        subgroups=shuffles,
        shuffled=lanes if shuffles else 0,
        items=items,
        width=width,
        size=problem.places * problem.columns,
        load=_load(shader, node, problem, plan, items),
        type=scalars.glsl_type(dtype),
        result=shader.buffer(node.outputs[0], writes=True, reads=True),
        method=_method(problem, target),
        atomic=f"atomic{problem.mode[:3].title()}",
        identity=hex(_identity_bits(problem)),
        combine=scalars.operation(combine, ["x", "y"], dtype, dtype),
        to_bits=scalars.to_bits(["x"], dtype),
        from_bits=scalars.from_bits("word", dtype),
        **plan._asdict(),
    )


ATOMIC = Template(
    "scatter",
    (indexing.scatter,),
    _write,
    describe=_describe,
    plans=lambda problem, target: [] if problem.mode == "set" else [_plan(problem, target)],
    shared=_shared,
    operands=Operands.FORMULAS,
)
