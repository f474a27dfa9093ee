"""Follows the channels of each convolution's images through a graph, forwards and backwards."""

import itertools
from collections import defaultdict

from vktrace.compiler.passes.channels import Channels, along, by_axis, carried
from vktrace.compiler.passes.convolutions import is_depthwise
from vktrace.compiler.primitives import repeat, repeat_while
from vktrace.core.graph import Graph, Node, Value
from vktrace.ops import indexing, views
from vktrace.ops.convolution import CONVOLUTIONS, convolution
from vktrace.ops.elementwise import Elementwise
from vktrace.ops.ordering import after
from vktrace.ops.reductions import Reduction
from vktrace.ops.view_family import View, axes_of_view, is_regular_view
from vktrace.transforms.branches import cond_p

LOOPS = (repeat, repeat_while)
_REORDERINGS = (views.reshape_p, views.transpose_p)


def _axes(node: Node) -> dict[int, int]:
    """For each axis of the node's image operand, the axis of the result that it becomes."""
    if isinstance(node.primitive, View) and node.primitive.locate:
        return axes_of_view(node)
    axes = range(node.inputs[0].type.ndim)
    if isinstance(node.primitive, Reduction):
        kept = (axis for axis in axes if axis not in node.params["axes"])
        return {old: new for new, old in enumerate(kept)}
    return {axis: axis for axis in axes} if node.primitive in (views.concatenate_p, after) else {}


def _shows_image(node: Node) -> bool:
    return is_regular_view(node.primitive) and node.primitive is not views.broadcast_p


def _images(node: Node) -> tuple[Value, ...]:
    """The operands whose channels may be those of the result."""
    takes_several = isinstance(node.primitive, Elementwise) or node.primitive is views.concatenate_p
    return node.inputs if takes_several else node.inputs[:1]


def _across(node: Node, operand: Value, channels: Channels, is_forwards: bool) -> Channels:
    """The result's channels from the operand's, or the reverse."""
    if node.primitive not in _REORDERINGS:
        channels = channels[:1]  # A group axis that is still apart here is a batch, as under `vmap`.
    if node.primitive is views.reshape_p or isinstance(node.primitive, Elementwise):
        return channels
    if not (axes := _axes(node)):
        return ()
    old, new = operand.type.shape, node.outputs[0].type.shape
    if is_forwards:
        return carried(channels, old, new, axes)
    return carried(channels, new, old, {moved: axis for axis, moved in axes.items()})


def _grouped(image: Value) -> Channels:
    """The channels of [group, example, *space, channel]."""
    return along(image.type.shape, 0, -1)


def _are_last(channels: Channels) -> bool:
    return bool(channels) and channels[0].step == 1


def _has_more(channels: Channels, known: Channels) -> bool:
    """Whether they include those that are `known`. A group norm's statistics bring only the groups along."""
    new, old = channels[0], known[0]
    return new != old and new.step <= old.step and new.step * new.size >= old.step * old.size


class ChannelFlow:
    """The values of a graph, and of those inside it, that should have their channels last in memory."""

    def __init__(self, graph: Graph) -> None:
        # Values that come from a channels-last result, and values that lead to a channels-last operand.
        self.made: dict[Value, Channels] = {}
        self.wanted: dict[Value, Channels] = {}
        # The updates with which a loop stacks one row in each step.
        self.stackers: set[Node] = set()
        # Values that keep the order in which the program spells them, unless a convolution wants another.
        self._kept = set(graph.outputs)
        self._producers: dict[Value, Node] = {}
        self._readers: dict[Value, list[Node]] = defaultdict(list)
        # What takes on a value's order unchanged: the other side of a loop's or a branch's edge, or a stack.
        self._heirs: dict[Value, list[Value]] = defaultdict(list)
        self._starts: dict[Value, Value] = {}
        self._convolutions: list[Node] = []
        self._index(graph)

        # Products set the order. Depthwise work runs in either, and so follows its neighbours.
        self._last: set[Node] = set()
        depthwise = list(filter(is_depthwise, self._convolutions))
        for node in itertools.filterfalse(is_depthwise, self._convolutions):
            self._put_channels_last(node)
        bound = {node for node in reversed(depthwise) if self._bind_to_result(node)}
        for node in depthwise:
            if node not in bound and self._suits_channels_last(node):
                self._put_channels_last(node)
        for carry, start in self._starts.items():
            self._spread_backwards(start, self.made.get(carry, ()))

    def of(self, value: Value) -> Channels:
        """Readers come first, as they load each element many times."""
        return self.wanted.get(value) or (() if value in self._kept else self.made.get(value, ()))

    def works_channels_last(self, node: Node) -> bool:
        has_one_channel = not _grouped(node.inputs[0])
        return node in self._last or (has_one_channel and node.outputs[0] in self.wanted)

    def _index(self, graph: Graph) -> None:
        for node in graph.nodes:
            self._producers.update(dict.fromkeys(node.outputs, node))
            for operand in _images(node):
                self._readers[operand].append(node)
            if node.primitive in CONVOLUTIONS:
                self._convolutions.append(node)
            elif node.primitive in LOOPS:
                self._index_loop(node, graph)
            elif node.primitive is cond_p:
                for branch in node.params["branches"]:
                    self._index(branch)
                    self._hand_on((*node.inputs[1:], *branch.outputs), (*branch.inputs, *node.outputs))

    def _index_loop(self, loop: Node, outer: Graph) -> None:
        """A carry lies as the body makes it, so only its first value can need a transpose."""
        body, first = loop.params["body"], len(loop.inputs) - len(loop.outputs)
        self._index(body)
        self._hand_on((*loop.inputs[:first], *body.outputs), body.inputs)
        self._hand_on(body.outputs, loop.outputs)
        self._starts.update(zip(body.inputs[first:], loop.inputs[first:], strict=True))
        for old, new, result in zip(body.inputs[first:], body.outputs, loop.outputs, strict=True):
            update = self._producers.get(new)
            if update and update.primitive is indexing.update_slice and result not in outer.outputs:
                stack, row = update.inputs[:2]
                if stack is old and row.type.shape == (1, *stack.type.shape[1:]):
                    self.stackers.add(update)
                    self._heirs[row].append(new)

    def _hand_on(self, values: tuple[Value, ...], heirs: tuple[Value, ...]) -> None:
        for value, heir in zip(values, heirs, strict=True):
            self._heirs[value].append(heir)

    def _put_channels_last(self, node: Node) -> None:
        def channels(image: Value) -> Channels:
            # A product gains nothing from the place of its groups alone.
            return _grouped(image) if image.type.shape[-1] > 1 or is_depthwise(node) else ()

        self._last.add(node)
        self._spread_backwards(node.inputs[0], channels(node.inputs[0]))
        if node.primitive is convolution:
            self._spread_forwards(node.outputs[0], channels(node.outputs[0]))
        else:
            self._spread_backwards(node.inputs[1], channels(node.inputs[1]))

    def _source(self, x: Value) -> tuple[Value, Channels]:
        """What a convolution's input is a view of, and where the channels lie in that."""
        channels = _grouped(x)
        while (view := self._producers.get(x)) and _shows_image(view):
            x = view.inputs[0]
            channels = _across(view, x, channels, is_forwards=False)
        return x, channels

    def _bind_to_result(self, depthwise: Node) -> bool:
        """Keeps it and its input channels first, if a result would otherwise need a copy."""
        (out,), (source, channels) = depthwise.outputs, self._source(depthwise.inputs[0])
        is_free = depthwise.primitive is convolution and out not in self.wanted and source not in self.wanted
        if not is_free or _are_last(channels) or not self._leads_to_kept(out):
            return False
        self._kept.add(source)
        return True

    def _leads_to_kept(self, start: Value) -> bool:
        """Whether elementwise work on a convolution's result ends in a kept value with channels first."""
        pending, seen = [(start, _grouped(start))], {start}
        while pending:
            value, channels = pending.pop()
            if value in self._kept and not _are_last(channels):
                return True
            for reader in self._readers[value]:
                is_fused = reader.primitive in _REORDERINGS or isinstance(reader.primitive, Elementwise)
                if is_fused and reader.outputs[0] not in seen:
                    seen.add(reader.outputs[0])
                    pending.append((reader.outputs[0], _across(reader, value, channels, is_forwards=True)))
        return False

    def _suits_channels_last(self, depthwise: Node) -> bool:
        x = depthwise.inputs[0]
        if not _grouped(x):
            return depthwise.primitive is convolution and self._is_read_channels_last(depthwise.outputs[0])
        is_made_so = any(0 in by_axis(span, x.type.shape) for span in self.made.get(x, ()))
        return is_made_so or _are_last(self._source(x)[1])

    def _is_read_channels_last(self, image: Value) -> bool:
        channels = _grouped(image)
        while view := next((node for node in self._readers[image] if node.primitive in _REORDERINGS), None):
            image, channels = view.outputs[0], _across(view, image, channels, is_forwards=True)
        return _are_last(channels)

    def _spread_forwards(self, start: Value, channels: Channels) -> None:
        pending = [(start, channels)]
        while pending:
            value, channels = pending.pop()
            if channels and (value not in self.made or _has_more(channels, self.made[value])):
                self.made[value] = channels
                pending += [(heir, channels[:1]) for heir in self._heirs.get(value, ())]
                for reader in self._readers[value]:
                    if len(reader.outputs) == 1:
                        pending.append((reader.outputs[0], _across(reader, value, channels, True)))

    def _spread_backwards(self, start: Value, channels: Channels) -> None:
        pending = [(start, channels)]
        while pending:
            value, channels = pending.pop()
            if channels and value not in self.wanted:
                self.wanted[value] = channels
                # What is stretched is small, and its order is no concern of the image's readers.
                if (maker := self._producers.get(value)) and maker.primitive is not views.broadcast_p:
                    pending += [(x, _across(maker, x, channels, False)) for x in _images(maker)]
