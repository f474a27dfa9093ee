"""Single operations that the workloads use little or not at all. They have no targets."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from cases import Case
from workloads import normal, on_device

NCHW, NHWC = ("NCHW", "OIHW", "NCHW"), ("NHWC", "HWIO", "NHWC")


def unary(function: Callable[[Any], Any], *shape: int, dtype: Any = np.float32) -> Callable[[Any], Case]:
    return lambda lib: on_device(lib, function, normal(0, *shape, dtype=dtype), tolerance=1e-4)


def convolution(
    lib: Any, images: tuple[int, ...], filters: tuple[int, ...], layout: tuple[str, ...], gradients: bool
) -> Case:
    """In float16, with as many channels out as in, so that the images can serve as the cotangent."""
    groups = images[layout[0].index("C")] // filters[layout[1].index("I")]

    def forward(x: Any, w: Any) -> Any:
        return lib.lax.conv_general_dilated(
            x, w, (1, 1), "SAME", dimension_numbers=layout, feature_group_count=groups
        )

    x, w = normal(0, *images, dtype=np.float16, scale=0.1), normal(1, *filters, dtype=np.float16, scale=0.1)
    return on_device(
        lib, (lambda x, w: lib.vjp(forward, x, w)[1](x)) if gradients else forward, x, w, tolerance=3e-3
    )


def conv_transpose(lib: Any) -> Case:
    x, w = normal(0, 32, 32, 32, 256, dtype=np.float16), normal(1, 4, 4, 256, 128, dtype=np.float16)
    return on_device(lib, lambda x, w: lib.lax.conv_transpose(x, w, (2, 2), "SAME"), x, w, tolerance=3e-3)


_dense = functools.partial(convolution, images=(64, 128, 28, 28), filters=(128, 128, 3, 3), layout=NCHW)
_depthwise = functools.partial(convolution, images=(64, 56, 56, 128), layout=NHWC)

_CASES: dict[str, Callable[[Any], Case]] = {
    "transpose": unary(lambda x: x.T, 8192, 4096),
    "nchw_to_nhwc": unary(lambda x: x.transpose(0, 2, 3, 1), 64, 256, 56, 56, dtype=np.float16),
    "sum_short_rows": unary(lambda x: x.sum(1), 1 << 22, 10),
    "argmax": unary(lambda x: x.argmax(1), 1024, 50257),
    "cumsum_columns": unary(lambda x: x.cumsum(0), 4096, 4096),
    "argsort_rows": unary(lambda x: x.argsort(), 4096, 1024),
    "sort": unary(lambda x: x.sort(), 1 << 22),
    "conv_nchw": functools.partial(_dense, gradients=False),
    "conv_nchw_grad": functools.partial(_dense, gradients=True),
    "conv_transpose": conv_transpose,
    "depthwise_7x7": functools.partial(_depthwise, filters=(7, 7, 1, 128), gradients=False),
    "depthwise_grad": functools.partial(_depthwise, filters=(3, 3, 1, 128), gradients=True),
}
OPERATIONS: dict[str, tuple[Callable[[Any], Case], float | None]] = {
    name: (case, None) for name, case in _CASES.items()
}
