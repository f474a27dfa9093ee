"""Graphs of whole models: wire them by name, train them together or in stages, rewire them and see them."""

from vktrace.stages._concat import ConcatNode
from vktrace.stages._cross_validation import CrossValidation, cross_validate
from vktrace.stages._data import Batch, FeatureSet, Output, Sampler
from vktrace.stages._diagram import Diagram
from vktrace.stages._foreign import ForeignModel
from vktrace.stages._graph import ModelGraph
from vktrace.stages._keras import KerasModel
from vktrace.stages._nodes import AppliedLoss, MergeNode, ModelNode
from vktrace.stages._scikit import ScikitModel
from vktrace.stages._torch import TorchModel
from vktrace.stages._wiring import Node, Reference

__all__ = [
    "AppliedLoss",
    "Batch",
    "ConcatNode",
    "CrossValidation",
    "Diagram",
    "FeatureSet",
    "ForeignModel",
    "KerasModel",
    "MergeNode",
    "ModelGraph",
    "ModelNode",
    "Node",
    "Output",
    "Reference",
    "Sampler",
    "ScikitModel",
    "TorchModel",
    "cross_validate",
]
