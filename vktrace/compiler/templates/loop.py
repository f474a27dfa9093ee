"""The template for a whole loop. Its code was written before, in `whole_loops`, to see whether it fits."""

from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.passes.legalize import legal_form
from vktrace.compiler.primitives import copy, loop_kernel, overwritten
from vktrace.compiler.target import Target
from vktrace.compiler.template import Template
from vktrace.core.graph import Node
from vktrace.core.tensor import Tensor


@legal_form(loop_kernel)
def _legal_form(target: Target, node: Node, *operands: Tensor) -> list[Tensor]:
    return node.apply([copy(x) if number in overwritten(node) else x for number, x in enumerate(operands)])


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    kernel, operands, results = node.params["kernel"], iter(node.inputs), iter(node.outputs)
    # Operands that differ in their shape alone may be one array, and so have one binding.
    names = [
        shader.buffer(
            next(results) if writes else shader.fusion.roots.unreshaped(next(operands)), writes, reads
        )
        for _, reads, writes in kernel.uses
    ]
    slots = {name: kernel.with_buffers(str(text), names) for name, text in kernel.slots.items()}
    launch = shader.launch(kernel.groups, subgroups=kernel.uses_subgroups, shared=kernel.shared, **slots)
    return launch._replace(effort=kernel.effort)


LOOP = Template("loop", (loop_kernel,), _write)
