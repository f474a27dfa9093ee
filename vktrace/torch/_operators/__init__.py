"""The ATen operators, by family. Importing a file registers its operators."""

from vktrace.torch._operators import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    control,
    convolution,
    creation,
    indexing,
    normalization,
    padding,
    pooling,
    products,
    reductions,
    sampling,
    shapes,
    signals,
    transformer,
)
