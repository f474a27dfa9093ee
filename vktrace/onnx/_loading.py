"""`load`, which sorts a file's tensors into weights and constants, and puts them on the device."""

import math

import numpy as np
import onnx

from vktrace import tree_util
from vktrace.calls.array import from_host
from vktrace.core import dtypes
from vktrace.core.source import warn_user
from vktrace.core.tensor import Tensor
from vktrace.core.types import ArrayType
from vktrace.onnx import _roles, _saving, _validation
from vktrace.onnx._definition import Definition
from vktrace.onnx._files import Source, read_model
from vktrace.onnx._interpreter import MAX_FOLDED_SIZE
from vktrace.onnx._model import Model
from vktrace.onnx._operators.contributed.block_quantized import packed_at_load
from vktrace.onnx._parser import Parser, element_type, initializers
from vktrace.onnx._values import Value, is_known


def _uploaded(data: np.ndarray) -> Tensor:
    return from_host(np.ascontiguousarray(data), ArrayType(data.shape, data.dtype))


def load(source: Source, *, varying_axes: bool = True) -> Model:
    """Import an ONNX model from a path, from bytes or from an `onnx.ModelProto`.

    Anything in it that is unsupported raises here, all in one list. Lengths that change between calls are
    padded, so that they share programs. With `varying_axes=False`, each shape gets a program of its own.

    >>> model = vktrace.onnx.load("classifier.onnx")  # doctest: +SKIP
    >>> gradients = vktrace.grad(lambda model: model(images).sum())(model)  # doctest: +SKIP
    """
    proto, path = read_model(source)
    parser, stored = Parser(path, proto.functions), initializers(proto.graph)
    inputs = parser.ports(x for x in proto.graph.input if x.name not in stored)
    outputs, body = parser.ports(proto.graph.output), parser.main_graph(proto)
    parser.check()
    _validation.check_steps(body)
    if parser.uses_float64:
        warn_user("The model uses float64, which vktrace computes as float32.")

    static = _roles.static_names(body, inputs, stored)
    fixed, filters = static | _roles.frozen_names(body), _roles.filter_names(body)
    definition, weights = Definition(body, inputs, outputs, static, varying_axes), []
    products = _roles.packed_products(body)

    def read(name: str) -> Value:
        return parser.tensor(stored[name], name)

    for name in stored:
        data = read(name)
        if name in products and (matrix := packed_at_load(products[name], stored, read)) is not None:
            definition.constants[name] = tree_util.tree_map(_uploaded, matrix)
        # Exporters store their epsilons and exponents as scalar initializers.
        elif data.dtype in dtypes.FLOATS and data.shape and data.size and name not in fixed:
            definition.weight_types[name] = ArrayType(data.shape, data.dtype)
            if name in filters and data.ndim > 2:
                definition.filters.add(name)
            weights.append(_uploaded(definition.stored(name, data)))
        elif math.prod(data.shape) > MAX_FOLDED_SIZE:
            definition.constants[name] = tree_util.tree_map(_uploaded, data)
        else:
            definition.constants[name] = data
    # What the device holds exactly is not kept on the host as well.
    uploaded = [name for name, x in definition.constants.items() if not is_known(x)]
    exact = [name for name in uploaded if element_type(stored[name]) != onnx.TensorProto.DOUBLE]
    definition.omitted = frozenset([*definition.weight_types, *exact])
    definition.outline = _saving.outline(proto, path, definition.omitted)
    _validation.inferred(definition.outline, definition.omitted, body)
    return Model(definition, tuple(weights))
