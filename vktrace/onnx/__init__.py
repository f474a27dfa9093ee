"""ONNX models as ordinary traceable functions.

>>> model = vktrace.onnx.load("resnet.onnx")  # doctest: +SKIP
>>> logits = model(images)  # doctest: +SKIP
"""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("ONNX models need the onnx package: pip install 'vktrace[onnx]'", name="onnx")

from vktrace.onnx import backend
from vktrace.onnx._describe import describe
from vktrace.onnx._loading import load
from vktrace.onnx._model import Model
from vktrace.onnx._ports import Port

__all__ = ["Model", "Port", "backend", "describe", "load"]
