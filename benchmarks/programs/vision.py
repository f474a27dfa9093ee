"""Convolutional networks."""

import ml_dtypes
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree
from programs.networks import adam_step, convolve, cross_entropy, perceptron, standardize


def resnet18_train_bf16(kit: Kit) -> Case:
    """An Adam step of ResNet-18 with batch norm, on 256 images of 32 x 32."""
    relu = kit.nn.relu
    batch, side, blocks_per_stage = kit.size((256, 32, 2), (4, 8, 1))
    widths = kit.size((64, 128, 256, 512), (8, 8, 8, 8))

    def normed_convolution(x: Array, filters: Array, stride: int = 1) -> Array:
        return standardize(kit, convolve(kit, x, filters, stride), axes=(0, 1, 2))

    def residual(block: Tree, x: Array) -> Array:
        halves = "shortcut" in block
        inner = relu(normed_convolution(x, block["first"], 2 if halves else 1))
        inner = normed_convolution(inner, block["second"])
        return relu(inner + (normed_convolution(x, block["shortcut"], 2) if halves else x))

    def loss(weights: Tree, images: Array, labels: Array) -> Array:
        x = relu(normed_convolution(images.astype(kit.jnp.bfloat16), weights["stem"]))
        for block in weights["blocks"]:
            x = residual(block, x)
        return cross_entropy(kit, x.mean((1, 2)) @ weights["head"], labels)

    blocks, inputs = [], widths[0]
    for stage, width in enumerate(widths):
        for position in range(blocks_per_stage):
            blocks.append({"first": kit.filters(3, inputs, width), "second": kit.filters(3, width, width)})
            if stage > 0 and position == 0:
                blocks[-1]["shortcut"] = kit.filters(1, inputs, width)
            inputs = width
    weights = {"stem": kit.filters(3, 3, widths[0]), "blocks": blocks, "head": kit.matrix(widths[-1], 10)}
    images, labels = kit.normal(batch, side, side, 3), kit.integers(batch, below=10)
    # Rounding to bfloat16 switches some units of each ReLU, and the early layers' gradients pass through 17.
    return adam_step(kit, loss, weights, images, labels, gradients=Tolerance(0.6))


def convnext_bf16(kit: Kit) -> Case:
    """Three stages of ConvNeXt, with depthwise 7 x 7 filters, on 64 images of 224 x 224."""
    batch, side, blocks_per_stage = kit.size((64, 224, 3), (1, 32, 1))
    widths = kit.size((96, 192, 384), (8, 8, 8))

    def features(stages: Tree, x: Array) -> Array:
        for patches, blocks in stages:
            x = standardize(kit, convolve(kit, x, patches, stride=patches.shape[0]))
            for depthwise, layers in blocks:
                mixed = convolve(kit, x, depthwise, groups=x.shape[-1])
                x = x + perceptron(layers, standardize(kit, mixed), kit.nn.gelu)
        return x.mean((1, 2))

    def block(width: int) -> Tree:
        return kit.filters(7, 1, width), kit.dense_layers(width, 4 * width, width)

    stages = [
        (kit.filters(patch, inputs, width), [block(width) for _ in range(blocks_per_stage)])
        for patch, inputs, width in zip((4, 2, 2), (3, *widths[:-1]), widths, strict=True)
    ]
    arguments = stages, kit.normal(batch, side, side, 3)
    narrow = kit.jax.tree.map(lambda leaf: leaf.astype(ml_dtypes.bfloat16), arguments)
    return kit.case(features, *narrow, tolerance=Tolerance(3e-2))
