"""The template for a user's own GLSL."""

import math

from vktrace.compiler.codegen.shader import Launch, Shader
from vktrace.compiler.program import Kernel
from vktrace.compiler.template import Template
from vktrace.core.dtype_records import RECORDS
from vktrace.core.errors import UnsupportedError
from vktrace.core.graph import Node
from vktrace.core.types import ArrayType
from vktrace.transforms.user_kernel import kernel_p


def _declaration(name: str, type: ArrayType, buffer: str, is_output: bool) -> str:
    view, qualifier = (f"Write_{name}", "") if is_output else (f"Read_{name}", "readonly ")
    element = RECORDS[type.dtype].user_element
    lines = [
        f"layout(buffer_reference, std430, buffer_reference_align = {type.dtype.itemsize}) "
        f"{qualifier}buffer {view} {{ {element} at[]; }};",
        f"#define {name} {view}({buffer}).at",
        f"const uint {name}_size = {type.size}u;",
    ]
    if type.ndim:
        lines.append(f"const uint {name}_shape[] = uint[]({', '.join(f'{n}u' for n in type.shape)});")
    return "\n".join(lines)


def _write(shader: Shader, node: Node, plan: None) -> Launch:
    kernel, target, roots = node.params["kernel"], shader.target, shader.fusion.roots
    x, y, z = kernel.workgroup
    if math.prod(kernel.workgroup) > target.max_invocations or z > 64:
        raise UnsupportedError(
            f"The kernel `{kernel}` asks for workgroups of {kernel.workgroup}, and this device allows "
            f"{target.max_invocations} invocations in all, and 64 along z."
        )
    arrays = [
        _declaration(f"in{number}", value.type, shader.buffer(roots.unreshaped(value)), False)
        for number, value in enumerate(node.inputs)
    ] + [
        _declaration(f"out{number}", value.type, shader.buffer(value, writes=True), True)
        for number, value in enumerate(node.outputs)
    ]
    head = shader.launch(1, x=x, y=y, z=z, arrays="\n".join(arrays))
    # The user's text is added last, so that nothing in it can be mistaken for a slot or a marker.
    return head._replace(
        kernel=Kernel(kernel.name, f"{head.kernel.source}{kernel.glsl}\n"),
        groups=kernel.grid,
        flops=kernel.flops,
        effort=math.prod(kernel.grid) * math.prod(kernel.workgroup),
        why_not_split="its workgroups might wait for each other" if kernel.may_communicate else None,
    )


USER = Template("user", (kernel_p,), _write)
