"""Turns keys of any dtype into unsigned integers that are ordered alike."""

import functools
from collections.abc import Callable

import numpy as np

from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Shader
from vktrace.compiler.fusion.roots import LEAST_INEXACT_COST
from vktrace.compiler.index import variable
from vktrace.compiler.passes.simplify import uniform_value
from vktrace.compiler.primitives import copy, is_formula
from vktrace.core import dtypes
from vktrace.core.graph import Node, Value
from vktrace.core.tensor import Tensor
from vktrace.core.tracer import Tracer
from vktrace.ops import elementwise as ew
from vktrace.ops import views

# Keys whose formula is longer than this are stored, without a look at the rest of it.
MAX_REPEATED_NODES = 48

Function = Callable[[Tensor], Tensor]


def bit_count(keys: Tensor) -> int:
    """How many bits of `as_unsigned(keys)` are used."""
    return 1 if keys.dtype == dtypes.BOOL else 8 * keys.itemsize


def as_unsigned(keys: Tensor, descending: bool = False) -> Tensor:
    """uint32, or uint64 for keys of that width. NaN is the largest, and -0 equals 0."""
    bits, dtype = bit_count(keys), dtypes.UINT64 if keys.itemsize == 8 else dtypes.UINT32
    if keys.dtype in dtypes.FLOATS:
        # A float's magnitude orders like its bits, and negating those puts -0 on 0.
        # 16-bit keys are not widened first, which would let extra precision break their ties.
        signed = np.dtype(f"i{keys.itemsize}")
        infinity = int(np.array(np.inf, keys.dtype).view(signed))
        word = ew.convert(ew.bitcast(keys, dtype=signed), np.promote_types(signed, dtypes.INT32))
        magnitude = word & dtypes.extremes(signed)[1]
        keys = ew.select(
            magnitude > infinity,
            views.full(word.type, infinity + 1),
            ew.select(word < 0, -magnitude, magnitude),
        )
    unsigned = ew.convert(keys, dtype)
    if keys.dtype in dtypes.SIGNED:
        unsigned = ew.add(unsigned, views.full(unsigned.type, 1 << bits - 1))
    return ew.bitwise_xor(unsigned, views.full(unsigned.type, (1 << bits) - 1)) if descending else unsigned


def largest_like(keys: Tensor) -> Tensor:
    return views.full(keys.type, dtypes.extremes(keys.dtype)[1])


def settled(keys: Tensor) -> Tensor:
    """`keys` for several kernels to read. A costly formula is stored, since two need not round it alike."""
    assert isinstance(keys, Tracer)
    waiting, seen = [keys.value], set()
    while waiting:
        node = keys.recorder.producers.get(waiting.pop())
        if node is None or node in seen or node.primitive is copy or not is_formula(node):
            continue
        seen.add(node)
        if getattr(node.primitive, "cost", 0) >= LEAST_INEXACT_COST or len(seen) > MAX_REPEATED_NODES:
            return copy(keys)
        waiting += node.inputs
    return keys


def as_function_of(keys: Tensor, x: Tensor) -> Function | None:
    """The function that gives `keys` from `x`, element by element, if there is a cheap one."""
    assert isinstance(keys, Tracer) and isinstance(x, Tracer)
    recorder, steps = keys.recorder, dict[Value, Node | None]()

    def visit(value: Value) -> bool:
        if value is x.value or value in steps or uniform_value(Tracer(recorder, value)) is not None:
            return True
        node = steps[value] = recorder.producers.get(value)
        is_cheap = (
            node and isinstance(node.primitive, ew.Elementwise) and node.primitive.cost < LEAST_INEXACT_COST
        )
        return bool(node and is_cheap and len(steps) <= MAX_REPEATED_NODES and all(map(visit, node.inputs)))

    def function(other: Tensor) -> Tensor:
        @functools.cache
        def again(value: Value) -> Tensor:
            if node := steps.get(value):
                return node.apply(list(map(again, node.inputs)))[0]
            return other if value is x.value else Tracer(recorder, value)

        return again(keys.value)

    return function if visit(keys.value) else None


def load_key(shader: Shader, keys: Value) -> str:
    """The body of a GLSL function that returns the element at `source`."""
    block = Block(shader)
    block.lines.append(f"return {block.element(keys, variable('source', keys.type.size))};")
    return block.text()
