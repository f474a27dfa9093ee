"""The errors that a program may want to catch, under our names and under those of `jax.errors`."""

from vktrace.core.errors import (
    ArgumentError,
    ConcretizationError,
    DeletedArrayError,
    DeviceError,
    DistributedError,
    DTypeError,
    FileFormatError,
    GraphError,
    IndexingError,
    IntegerOverflowError,
    LeakedTracerError,
    OutOfMemoryError,
    ShapeError,
    UnsupportedError,
    VktraceError,
)

__all__ = [
    "ArgumentError",
    "ConcretizationError",
    "ConcretizationTypeError",
    "DTypeError",
    "DeletedArrayError",
    "DeviceError",
    "DistributedError",
    "FileFormatError",
    "GraphError",
    "IndexingError",
    "IntegerOverflowError",
    "JaxRuntimeError",
    "LeakedTracerError",
    "NonConcreteBooleanIndexError",
    "OutOfMemoryError",
    "ShapeError",
    "TracerArrayConversionError",
    "TracerBoolConversionError",
    "TracerIntegerConversionError",
    "UnexpectedTracerError",
    "UnsupportedError",
    "VktraceError",
]

# JAX has a class for each way of asking for a traced value. Here the message says which it was.
ConcretizationTypeError = ConcretizationError
NonConcreteBooleanIndexError = ConcretizationError
TracerArrayConversionError = ConcretizationError
TracerBoolConversionError = ConcretizationError
TracerIntegerConversionError = ConcretizationError
UnexpectedTracerError = LeakedTracerError
JaxRuntimeError = DeviceError
