"""The standard `onnx.backend` interface: NumPy arrays in and out, in the dtypes that the model declares.

>>> outputs = vktrace.onnx.backend.prepare(model_proto).run([x])  # doctest: +SKIP
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from vktrace.core.errors import ArgumentError, UnsupportedError
from vktrace.onnx._files import Source, read_model
from vktrace.onnx._loading import load
from vktrace.onnx._model import Model
from vktrace.onnx._parser import NEWEST_OPSET, Parser
from vktrace.onnx._ports import by_name, to_declared

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A model that is ready to run many times."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = base.namedtupledict("Outputs", [port.name for port in model.outputs])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, for a list of inputs, a dict of them, or a single array."""
        if not isinstance(inputs, Mapping):
            inputs = by_name(self.model.inputs, inputs if isinstance(inputs, list | tuple) else [inputs], {})
        results = self.model.run(inputs, **kwargs)
        return self._outputs(*(to_declared(results[port.name], port) for port in self.model.outputs))


class Backend(base.Backend):
    """Runs models on vktrace's current device.

    The interface can name only "CPU" and "CUDA". "CPU" is its default, and stands for that device.
    """

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether `device` is "CPU", which stands for vktrace's current device."""
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: Source, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether every operator and dtype of the model is supported."""
        proto, path = read_model(model)
        parser = Parser(path, proto.functions)
        parser.ports([*proto.graph.input, *proto.graph.output])
        parser.main_graph(proto)
        return cls.supports_device(device) and not parser.problems

    @classmethod
    def prepare(cls, model: Source, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """Load a model to run many times. `kwargs` may hold the test runner's tolerances, to no effect."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"There is no device {device!r}.", "choose one with VKTRACE_DEVICE.")
        if unknown := sorted(kwargs.keys() - {"rtol", "atol"}):
            raise ArgumentError(f"prepare has no options {unknown}.")
        return BackendRep(load(model))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node, as of the operator set `opset_version`, which by default is the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(names):
                raise ArgumentError(f"The node takes the inputs {names}, but got {len(inputs)}.")
            inputs = dict(zip(names, inputs, strict=True))
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        if outputs_info is not None:
            outputs = [_info(x.name, *info) for x, info in zip(outputs, outputs_info, strict=True)]
        ports = [_info(name, x.dtype, x.shape) for name, x in arrays.items()]
        opset = kwargs.pop("opset_version", min(NEWEST_OPSET, onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(
            onnx.helper.make_graph([node], "node", ports, outputs),
            opset_imports=[onnx.helper.make_opsetid("", opset)],
        )
        return cls.prepare(onnx.shape_inference.infer_shapes(model), device, **kwargs).run(arrays)


def _info(name: str, dtype: Any, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(
        name, onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape
    )


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
