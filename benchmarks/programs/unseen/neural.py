"""Generative models, experts, radiance fields and learned solutions of equations."""

import math

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree
from programs.networks import cross_entropy, perceptron


def vae_grad(kit: Kit) -> Case:
    """The gradient of a variational autoencoder's bound, on 2,048 binary images."""
    jnp, nn = kit.jnp, kit.nn
    batch, pixels, width, latent = kit.size((2048, 784, 512, 32), (8, 12, 16, 4))

    def loss(weights: Tree, images: Array, key: Array) -> Array:
        encoder, decoder = weights
        mean, log_variance = jnp.split(perceptron(encoder, images, nn.silu), 2, axis=1)
        code = mean + jnp.exp(log_variance / 2) * kit.random.normal(key, mean.shape)
        logits = perceptron(decoder, code, nn.silu)
        divergence = (mean**2 + jnp.exp(log_variance) - log_variance - 1).sum(axis=1) / 2
        return ((nn.softplus(logits) - images * logits).sum(axis=1) + divergence).mean()

    weights = (
        kit.dense_layers(pixels, width, width, 2 * latent),
        kit.dense_layers(latent, width, width, pixels),
    )
    images = (kit.uniform(batch, pixels) < 0.3).astype(np.float32)
    gradient = kit.jax.value_and_grad(loss)
    return kit.case(gradient, weights, images, kit.random.PRNGKey(0), tolerance=Tolerance(1e-4, 5e-3))


def experts_bf16(kit: Kit) -> Case:
    """A layer of eight experts, of which each of 8,192 tokens goes to two, as far as they have room."""
    jnp, nn = kit.jnp, kit.nn
    tokens, width, experts = kit.size((8192, 1024, 8), (32, 16, 4))
    room = 5 * tokens // (2 * experts)

    def layer(router: Array, up: Array, down: Array, x: Array) -> Array:
        scores, chosen = kit.lax.top_k(jnp.dot(x.astype(jnp.float32), router, precision="highest"), 2)
        chosen = chosen.ravel()
        queued = jnp.cumsum(nn.one_hot(chosen, experts, dtype=jnp.int32), axis=0)
        place = jnp.take_along_axis(queued, chosen[:, None], axis=1)[:, 0] - 1
        inboxes = jnp.zeros((experts, room, width), x.dtype)
        inboxes = inboxes.at[chosen, place].set(jnp.repeat(x, 2, axis=0), mode="drop")
        hidden = nn.gelu(jnp.einsum("ecd,edf->ecf", inboxes, up))
        answers = jnp.einsum("ecf,efd->ecd", hidden, down).at[chosen, place].get(mode="fill", fill_value=0)
        gates = nn.softmax(scores).astype(x.dtype)
        return (answers.reshape(tokens, 2, width) * gates[..., None]).sum(axis=1)

    arrays = (
        kit.matrix(experts, width, 4 * width),
        kit.matrix(experts, 4 * width, width),
        kit.normal(tokens, width),
    )
    halves = [each.astype(jnp.bfloat16) for each in arrays]
    return kit.case(layer, kit.matrix(width, experts), *halves, tolerance=Tolerance(2e-2, outliers=1e-3))


def nerf_grad(kit: Kit) -> Case:
    """The gradient of a small radiance field's error, on 4,096 rays of 64 samples."""
    jnp, nn = kit.jnp, kit.nn
    rays, samples, width = kit.size((4096, 64, 128), (6, 8, 16))
    octaves = 2.0 ** np.arange(6, dtype=np.float32)

    def loss(layers: Tree, origins: Array, directions: Array, colours: Array) -> Array:
        points = origins[:, None] + jnp.linspace(0.0, 2.0, samples)[:, None] * directions[:, None]
        angles = (points[..., None] * octaves).reshape(rays, samples, -1)
        field = perceptron(layers, jnp.concatenate([points, jnp.sin(angles), jnp.cos(angles)], -1), nn.silu)
        depth = nn.softplus(field[..., 3]) * (2 / samples)
        shares = (1 - jnp.exp(-depth)) * jnp.exp(depth - jnp.cumsum(depth, axis=1))
        rendered = (shares[..., None] * nn.sigmoid(field[..., :3])).sum(axis=1)
        return jnp.mean((rendered - colours) ** 2)

    layers = kit.dense_layers(3 + 6 * len(octaves), width, width, width, width, 4)
    data = kit.normal(rays, 3), kit.normal(rays, 3, scale=0.5), kit.uniform(rays, 3)
    return kit.case(kit.jax.value_and_grad(loss), layers, *data, tolerance=Tolerance(2e-4, 1e-2))


def pinn_grad(kit: Kit) -> Case:
    """The gradient of a network's residual in Burgers' equation, at 20,000 points."""
    jnp, grad = kit.jnp, kit.jax.grad
    count, width, depth = kit.size((20_000, 64, 5), (10, 8, 2))
    viscosity = 0.01 / math.pi

    def loss(layers: Tree, times: Array, places: Array) -> Array:
        def u(t: Array, x: Array) -> Array:
            return t * (1 - x**2) * perceptron(layers, jnp.stack([t, x]), jnp.tanh)[0] - jnp.sin(math.pi * x)

        def residual(t: Array, x: Array) -> Array:
            return grad(u, 0)(t, x) + u(t, x) * grad(u, 1)(t, x) - viscosity * grad(grad(u, 1), 1)(t, x)

        return jnp.mean(kit.jax.vmap(residual)(times, places) ** 2)

    layers = kit.dense_layers(2, *[width] * depth, 1)
    points = kit.uniform(count), kit.uniform(count, low=-1)
    return kit.case(kit.jax.value_and_grad(loss), layers, *points, tolerance=Tolerance(2e-4, 1e-2))


def wavenet_grad(kit: Kit) -> Case:
    """The gradient of ten gated, dilated convolutions, on eight clips of 16,000 samples."""
    jnp, nn = kit.jnp, kit.nn
    clips, length, width, levels, depth = kit.size((8, 16_000, 64, 256, 10), (2, 24, 8, 16, 2))

    def loss(weights: Tree, audio: Array) -> Array:
        table, blocks, head = weights
        x, skips = table[audio[:, :-1]], 0.0
        for level, (filters, mixing) in enumerate(blocks):
            both = kit.lax.conv_general_dilated(
                x,
                filters,
                (1,),
                [(2**level, 0)],
                rhs_dilation=(2**level,),
                dimension_numbers=("NWC", "WIO", "NWC"),
            )
            update, skip = jnp.split(
                (jnp.tanh(both[..., :width]) * nn.sigmoid(both[..., width:])) @ mixing, 2, -1
            )
            x, skips = x + update, skips + skip
        return cross_entropy(kit, nn.silu(skips) @ head, audio[:, 1:])

    blocks = [(kit.matrix(2, width, 2 * width), kit.matrix(width, 2 * width)) for _ in range(depth)]
    weights = kit.normal(levels, width), blocks, kit.matrix(width, levels)
    audio = kit.integers(clips, length + 1, below=levels)
    return kit.case(kit.jax.value_and_grad(loss), weights, audio, tolerance=Tolerance(2e-4, 1e-2))
