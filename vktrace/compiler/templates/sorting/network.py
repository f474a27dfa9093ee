"""The template that sorts short runs of keys with a network of comparisons. It needs no subgroups."""

from typing import NamedTuple

import numpy as np

from vktrace.compiler import sizes
from vktrace.compiler.codegen import scalars
from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, shared_array
from vktrace.compiler.index import variable
from vktrace.compiler.primitives import sort_runs
from vktrace.compiler.template import Operands, Template
from vktrace.compiler.templates.sorting.keys import load_key
from vktrace.core import dtypes
from vktrace.core.graph import Node

# As many 64-bit keys as fit, with their positions, into the least shared memory that Vulkan allows.
LONGEST_RUN = 1024

# What it takes to load a key and its position, compare them and store them again.
_FLOPS_PER_ROUND = 16


class Runs(NamedTuple):
    length: int
    dtype: np.dtype


def _write(shader: Shader, node: Node, places: int) -> Launch:
    keys, run, store = node.inputs[0].type, node.params["run"], Block(shader)
    for result, name in zip(node.outputs, ("key", "position"), strict=True):
        store.write(result, variable("destination", keys.size), name)
    rows, threads = keys.size // keys.shape[-1], sizes.workgroup_size(shader.target)
    rounds = run.bit_length() * (run.bit_length() - 1) // 2
    return shader.launch(
        sizes.ceil_div(rows * sizes.round_up(keys.shape[-1], run), places),
        type=scalars.glsl_type(keys.dtype),
        last_key=scalars.constant(dtypes.extremes(keys.dtype)[1], keys.dtype),
        threads=threads,
        places=places,
        run=run,
        rows=rows,
        length=keys.shape[-1],
        load=load_key(shader, node.inputs[0]),
        store=store.text(),
    )._replace(effort=keys.size * rounds * _FLOPS_PER_ROUND)


SORT = Template(
    "sort",
    (sort_runs,),
    _write,
    describe=lambda node, orders: Runs(node.params["run"], node.inputs[0].type.dtype),
    # The places of a workgroup. Each invocation compares a pair of them.
    plans=lambda runs, target: [max(runs.length, 2 * sizes.workgroup_size(target))],
    shared=lambda runs, places, target: [
        shared_array("keys", runs.dtype, places),
        shared_array("positions", dtypes.UINT32, places),
    ],
    operands=Operands.FORMULAS,
)
