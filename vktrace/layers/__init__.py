"""The parts that networks are made of. A layer is a description; its weights live in explicit trees."""

from vktrace.layers._attention import MultiHeadAttention
from vktrace.layers._base import Imported, Layer, Sequential
from vktrace.layers._dense import Dense, Dropout, Embedding, Flatten
from vktrace.layers._images import AveragePool2D, Conv2D, GlobalAveragePool2D, MaxPool2D
from vktrace.layers._normalisation import BatchNorm, LayerNorm

__all__ = [
    "AveragePool2D",
    "BatchNorm",
    "Conv2D",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAveragePool2D",
    "Imported",
    "Layer",
    "LayerNorm",
    "MaxPool2D",
    "MultiHeadAttention",
    "Sequential",
]
