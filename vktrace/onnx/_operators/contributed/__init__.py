"""The operators that onnxruntime's optimiser, quantisers and model builder write, by family."""

from vktrace.onnx._operators.contributed import (  # noqa: F401
    attention,
    block_quantized,
    fused,
    grouped_attention,
    integer,
    normalization,
    rotary,
)
