"""The operators, by family. Importing a family registers it.

An operator that is missing here, but that the standard defines in terms of others, runs by that definition.
"""

from vktrace.onnx._operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    contributed,
    control,
    convolution,
    creation,
    indexing,
    normalization,
    pooling,
    products,
    quantization,
    randomness,
    recurrent,
    reductions,
    resizing,
    sampling,
    selection,
    sequences,
    shapes,
    signals,
)
