"""Lets small maps of one level, such as an optimiser's updates, share a kernel."""

from collections.abc import Iterable

from vktrace.compiler.device_model import DeviceModel
from vktrace.compiler.fusion.groups import MAX_NODES, Group
from vktrace.compiler.program import MAX_BINDINGS


def gather_siblings(level: Iterable[Group], model: DeviceModel) -> list[list[Group]]:
    """The kernels for the groups of one level."""
    kernels: list[list[Group]] = []
    small = []
    for group in level:
        is_map = group.anchor is None and group.columns is None and group.points is None
        if is_map and not group.totals and 0 < group.size <= model.largest_sibling:
            small.append(group)
        else:
            kernels.append([group])
    buffers = nodes = MAX_BINDINGS + MAX_NODES
    # In order of size, so that equal layers still give equal kernels.
    for group in sorted(small, key=lambda group: (group.size, group.nodes)):
        buffers, nodes = buffers + len(group.buffers), nodes + group.nodes
        if buffers > MAX_BINDINGS or nodes > MAX_NODES:
            kernels.append([])
            buffers, nodes = len(group.buffers), group.nodes
        kernels[-1].append(group)
    return kernels
