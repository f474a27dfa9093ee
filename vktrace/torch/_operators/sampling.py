"""Reading an image or a volume at the places that a grid gives."""

from typing import Any

from vktrace._front_ends.sampling import Method, Padding, sample_grid
from vktrace.core.tensor import Tensor
from vktrace.ops.promotion import widened
from vktrace.torch._registry import operator
from vktrace.transforms.reverse import vjp

# By PyTorch's numbers for them.
_METHODS: tuple[Method, ...] = ("linear", "nearest", "cubic")
_PADDINGS: tuple[Padding, ...] = ("zeros", "border", "reflection")


@operator("grid_sampler_2d grid_sampler_3d")
def grid_sample(image: Tensor, grid: Tensor, method: int, padding: int, align_corners: bool) -> Tensor:
    return sample_grid(image, grid, _METHODS[method], _PADDINGS[padding], align_corners)


@operator("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample_backward(cotangent: Tensor, image: Tensor, grid: Tensor, *settings: Any) -> Any:
    pullback = vjp(lambda *operands: grid_sample(*operands, *settings[:-1]), widened(image), widened(grid))[1]
    return pullback(widened(cotangent))
