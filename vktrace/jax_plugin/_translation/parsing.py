"""Reads a module into plain records, because MLIR's bindings are slow and a function may run many times.

Values become numbers, called slots. A tuple takes a slot for each array in it, so no rule meets one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from jaxlib.mlir import ir

from vktrace.core.errors import UnsupportedError
from vktrace.core.source import attributed_to, user_line
from vktrace.core.types import ArrayType
from vktrace.jax_plugin._translation.attributes import python_value
from vktrace.jax_plugin._translation.locations import Origin, Origins, primitive_name
from vktrace.jax_plugin._translation.refusals import lacking
from vktrace.jax_plugin._translation.types import MissingType, array_types

Slots = tuple[int, ...]


@dataclass(slots=True, eq=False)
class Step:
    """One operation of a block."""

    name: str
    operands: Slots
    results: Slots
    result_types: tuple[ArrayType, ...]
    regions: tuple[Block, ...]
    origin: Origin
    mlir: ir.Operation
    # Those that a rule has asked for so far, as Python values.
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Block:
    """The body of a function or of a region."""

    arguments: Slots
    argument_types: tuple[ArrayType, ...]
    steps: tuple[Step, ...]
    results: Slots
    result_types: tuple[ArrayType, ...]
    # What it reads of the blocks around it.
    captured: Slots
    parser: Parser


def describe(operation: ir.Operation) -> str:
    """The operation's name for an error, after JAX's own name for it."""
    name, attributes = operation.name, operation.attributes
    if name in ("stablehlo.custom_call", "stablehlo.composite"):
        name = python_value(attributes["name" if name == "stablehlo.composite" else "call_target_name"])
    primitive = primitive_name(operation.location)
    return f"`{primitive}` ({name})" if primitive else f"`{name}`"


class Parser:
    """Parses each function of one module when it is first needed."""

    def __init__(self, module: ir.Module) -> None:
        own = module.operation.attributes
        self.name: str = python_value(own["sym_name"]) if "sym_name" in own else "main"
        symbols = (each.operation for each in module.body.operations if "sym_name" in each.attributes)
        self.definitions = {python_value(each.attributes["sym_name"]): each for each in symbols}
        self._functions: dict[str, Block] = {}
        self._slots: dict[ir.Value, Slots] = {}
        self._slot_types: list[ArrayType] = []
        self._types: dict[ir.Type, tuple[ArrayType, ...]] = {}
        self._origins = Origins()

    def function(self, name: str) -> Block:
        if name not in self._functions:
            if name not in self.definitions or not len(self.definitions[name].regions[0].blocks):
                raise UnsupportedError(f"The module does not define the function `{name}`.")
            try:
                self._functions[name] = self._block(self.definitions[name].regions[0])
            except MissingType as missing:
                shown = self.name if name == "main" else name
                raise lacking(f"An argument or a result of `{shown}`", str(missing)) from None
        return self._functions[name]

    def forget(self) -> None:
        """Blocks refer to their parser, so the module would otherwise wait for the garbage collector."""
        self._functions.clear()

    def _block(self, region: ir.Region) -> Block:
        block = region.blocks[0]
        *operations, last = block.operations
        steps = tuple(step for each in operations if (step := self._step(each.operation)))
        arguments, results = self._slots_of(block.arguments), self._slots_of(last.operands)
        made = {*arguments, *(slot for step in steps for slot in step.results)}
        inner = (each.captured for step in steps for each in step.regions)
        read = itertools.chain(results, *(step.operands for step in steps), *inner)
        captured = tuple(slot for slot in dict.fromkeys(read) if slot not in made)
        return Block(arguments, self._of(arguments), steps, results, self._of(results), captured, self)

    def _step(self, operation: ir.Operation) -> Step | None:
        name, origin = operation.name, self._origins.of(operation.location)
        if name == "func.call":
            # First, so that a missing type is blamed on the operation that computes with it.
            with attributed_to(origin.users or user_line()):
                self.function(python_value(operation.attributes["callee"]))
        try:
            operands, results = self._slots_of(operation.operands), self._slots_of(operation.results)
            regions = tuple(map(self._block, operation.regions))
        except MissingType as missing:
            if name == "stablehlo.constant":
                return None  # JAX moves constants away from their lines, so its reader takes the blame.
            with attributed_to(origin.users or user_line()):
                raise lacking(describe(operation), str(missing)) from None
        return Step(name, operands, results, self._of(results), regions, origin, operation)

    def _slots_of(self, values: Iterable[ir.Value]) -> Slots:
        found: list[int] = []
        for value in values:
            if (slots := self._slots.get(value)) is None:
                first = len(self._slot_types)
                self._slot_types += self.array_types(value.type)
                slots = self._slots[value] = tuple(range(first, len(self._slot_types)))
            found += slots
        return tuple(found)

    def array_types(self, type: ir.Type) -> tuple[ArrayType, ...]:
        if (found := self._types.get(type)) is None:
            found = self._types[type] = array_types(type)
        return found

    def _of(self, slots: Slots) -> tuple[ArrayType, ...]:
        return tuple(map(self._slot_types.__getitem__, slots))
