"""Finds at load what makes a model invalid as a whole, and the types of its inner values."""

from collections import Counter
from collections.abc import Collection, Iterable

import onnx

from vktrace.core.errors import FileFormatError
from vktrace.onnx._parser import Body, Step
from vktrace.onnx._ports import printable

# Inference passes over the nodes of a domain that it does not know.
_UNCHECKED = "unchecked"
_PADDINGS = ("", "NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID")
_DIRECTIONS = ("bidirectional", "forward", "reverse")
_REDUCTIONS = ("add", "max", "mean", "min", "mul", "none")
# The words that an attribute may be, by operator and attribute.
_WORDS = {
    **{(name, "auto_pad"): _PADDINGS for name in ("AveragePool", "Conv", "ConvInteger", "ConvTranspose")},
    **{(name, "auto_pad"): _PADDINGS for name in ("LpPool", "MaxPool", "QLinearConv")},
    **{(name, "direction"): _DIRECTIONS for name in ("GRU", "LSTM", "RNN")},
    **{(name, "reduction"): _REDUCTIONS for name in ("ScatterElements", "ScatterND")},
    ("BitShift", "direction"): ("LEFT", "RIGHT"),
    ("DepthToSpace", "mode"): ("CRD", "DCR"),
    ("Gelu", "approximate"): ("none", "tanh"),
    ("GridSample", "mode"): ("bicubic", "bilinear", "cubic", "linear", "nearest"),
    ("GridSample", "padding_mode"): ("border", "reflection", "zeros"),
    ("Pad", "mode"): ("constant", "edge", "reflect", "wrap"),
    ("Resize", "keep_aspect_ratio_policy"): ("not_larger", "not_smaller", "stretch"),
    ("Resize", "mode"): ("cubic", "linear", "nearest"),
    ("RoiAlign", "mode"): ("avg", "max"),
}


def check_steps(body: Body) -> None:
    """Each value has one source, and each attribute that is a word is a known one."""
    sources = Counter(
        [*{*body.inputs, *body.constants}, *(x for step in body.steps for x in step.outputs if x)]
    )
    if twice := [name for name, count in sources.items() if count > 1]:
        raise FileFormatError(f"The model defines the value {twice[0]!r} more than once.")
    for step in body.steps:
        _check_words(step)
        for inner in (*step.subgraphs, *filter(None, [step.function])):
            check_steps(inner)


def _check_words(step: Step) -> None:
    for name, value in step.attributes.items():
        if (words := _WORDS.get((step.op_type, name))) and value not in words:
            choices = ", ".join(map(repr, filter(None, words)))
            raise FileFormatError(f"The model's {step} has {name}={value!r}, which is not one of {choices}.")


def _forget_shapes(graph: onnx.GraphProto, is_inner: bool = False) -> None:
    """Tools leave stale shapes behind when they edit a graph, and runtimes put up with those."""
    graph.ClearField("value_info")
    for port in (*graph.output, *(graph.input if is_inner else ())):
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")
    for axis in (axis for port in graph.input for axis in port.type.tensor_type.shape.dim):
        if axis.dim_value < 0:  # Some exporters mark a dynamic axis so.
            axis.ClearField("dim_value")
    _relax(graph.node)


def _relax(nodes: Iterable[onnx.NodeProto]) -> None:
    for node in nodes:
        # A node without a name would be impossible to find from the error.
        node.name = node.name or next(iter(node.output), "")
        # PyTorch exports signals with an axis fewer than the standard asks for.
        if node.op_type == "STFT" and not node.domain:
            node.domain = _UNCHECKED
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _forget_shapes(attribute.g, is_inner=True)


def _has_type(type: onnx.TypeProto) -> bool:
    return type.tensor_type.elem_type > 0 or type.WhichOneof("value") not in ("tensor_type", None)


def inferred(outline: bytes, omitted: Collection[str], body: Body) -> onnx.GraphProto:
    """The graph with the type of each value that the standard decides. Raises if some do not fit together."""
    model = onnx.ModelProto.FromString(outline)
    graph = model.graph
    _forget_shapes(graph)
    for function in model.functions:
        _relax(function.node)
        function.opset_import.add(domain=_UNCHECKED, version=1)
    model.opset_import.add(domain=_UNCHECKED, version=1)
    stored = {x.name: x for x in graph.initializer}
    inputs = [x for x in graph.input if x.name not in stored]
    inputs += [
        onnx.helper.make_tensor_value_info(x.name, x.data_type, x.dims)
        for x in stored.values()
        if x.name in omitted
    ]
    inputs += [
        onnx.helper.make_tensor_value_info(x.values.name, x.values.data_type, x.dims)
        for x in graph.sparse_initializer
    ]
    places = {step.outputs: number for number, step in enumerate(body.steps)}
    ordered = onnx.helper.make_graph(
        sorted(graph.node, key=lambda node: places[tuple(node.output)]),
        "model",
        inputs,
        graph.output,
        [x for x in stored.values() if x.name not in omitted],
    )
    graph.CopyFrom(ordered)
    model.ir_version = max(model.ir_version, 4)  # Before that, only inputs could have initializers.
    if not all(_has_type(x.type) for x in inputs):
        return graph
    try:
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        # Later lines are only the consequences of the first.
        raise FileFormatError(f"The model is invalid: {printable(str(error).splitlines()[0])}") from None
