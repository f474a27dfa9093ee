"""Graphics, image processing and generative models."""

import math

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree
from programs.networks import convolve, perceptron, standardize


def ray_marching(kit: Kit) -> Case:
    """Renders 16 blended spheres on a floor at 1280 x 720 by sphere tracing, with soft shadows."""
    jax, jnp, lax = kit.jax, kit.jnp, kit.lax
    height, width, spheres = kit.size((720, 1280, 16), (6, 8, 3))
    eye, sun = np.array([0, 1.5, -6], np.float32), np.array([0.48, 0.8, -0.36], np.float32)
    sky, far = np.array([0.6, 0.75, 0.95], np.float32), 20.0

    def length(vectors: Array) -> Array:
        return jnp.sqrt(jnp.sum(vectors**2, axis=-1))

    def render(centres: Array, radii: Array, colours: Array) -> Array:
        def gaps(point: Array) -> Array:
            return jnp.append(length(point - centres) - radii, point[1])

        def distance(point: Array) -> Array:
            return -kit.nn.logsumexp(-8 * gaps(point)) / 8

        def shade(direction: Array) -> Array:
            direction = direction / length(direction)
            depth = lax.fori_loop(
                0, 64, lambda _, t: jnp.minimum(t + distance(eye + t * direction), far), 0.0
            )
            point = eye + depth * direction
            normal = jax.grad(distance)(point)

            def towards_sun(_: Array, state: Tree) -> Tree:
                travelled, light = state
                clearance = distance(point + travelled * sun)
                return travelled + jnp.clip(clearance, 0.05, 0.5), jnp.minimum(
                    light, 8 * clearance / travelled
                )

            _, light = lax.fori_loop(0, 24, towards_sun, (0.05, 1.0))
            diffuse = jnp.maximum(jnp.sum(normal * sun) / length(normal), 0) * jnp.clip(light, 0, 1)
            surface = kit.nn.softmax(-8 * gaps(point)) @ colours * (0.2 + 0.8 * diffuse)
            fog = (depth / far) ** 2
            return ((1 - fog) * surface + fog * sky) ** (1 / 2.2)

        x, y = jnp.meshgrid(jnp.linspace(-0.8, 0.8, width), jnp.linspace(0.3, -0.6, height))
        return jax.vmap(jax.vmap(shade))(jnp.stack([x, y, jnp.ones_like(x)], axis=-1))

    centres = kit.uniform(spheres, 3, low=-1) * np.float32([3, 0.7, 2]) + np.float32([0, 1, 0])
    scene = centres, kit.uniform(spheres, low=0.3, high=0.7), kit.uniform(spheres + 1, 3, low=0.2)
    # A ray that grazes an outline may stop on either side of it.
    return kit.case(render, *scene, tolerance=Tolerance(1e-4, 1e-3, outliers=0.005))


def optical_flow(kit: Kit) -> Case:
    """Dense Lucas-Kanade flow between two frames of 1920 x 1080, on a pyramid of three levels."""
    jnp = kit.jnp
    height, width, levels, rounds = kit.size((1080, 1920, 3, 3), (16, 24, 2, 1))
    bell = np.exp(-0.5 * (np.arange(-5, 6, dtype=np.float32) / 2.5) ** 2)
    bell /= bell.sum()

    def blur(planes: Array) -> Array:
        across = kit.lax.conv(planes[:, None], bell.reshape(1, 1, 1, -1), (1, 1), "SAME")
        return kit.lax.conv(across, bell.reshape(1, 1, -1, 1), (1, 1), "SAME")[:, 0]

    def warp(image: Array, flow: Array) -> Array:
        rows, columns = image.shape
        y = jnp.clip(jnp.arange(rows)[:, None] + flow[0], 0, rows - 1)
        x = jnp.clip(jnp.arange(columns)[None, :] + flow[1], 0, columns - 1)
        top, left = jnp.minimum(y.astype(np.int32), rows - 2), jnp.minimum(x.astype(np.int32), columns - 2)
        down, right = y - top, x - left
        upper = (1 - right) * image[top, left] + right * image[top, left + 1]
        lower = (1 - right) * image[top + 1, left] + right * image[top + 1, left + 1]
        return (1 - down) * upper + down * lower

    def refine(before: Array, after: Array, flow: Array) -> Array:
        dy, dx = jnp.gradient(before)
        yy, xy, xx = blur(jnp.stack([dy * dy, dx * dy, dx * dx]))
        yy, xx = yy + 1e-2, xx + 1e-2
        for _ in range(rounds):
            change = before - warp(after, flow)
            along_y, along_x = blur(jnp.stack([dy * change, dx * change]))
            step = jnp.stack([xx * along_y - xy * along_x, yy * along_x - xy * along_y])
            flow = flow + step / (xx * yy - xy**2)
        return flow

    def track(frames: Array) -> Array:
        pyramid = [frames]
        for _ in range(levels - 1):
            pyramid.append(blur(pyramid[-1])[:, ::2, ::2])
        flow = refine(*pyramid[-1], jnp.zeros_like(pyramid[-1]))
        for pair in reversed(pyramid[:-1]):
            flow = refine(*pair, 2 * flow.repeat(2, axis=1).repeat(2, axis=2))
        return flow

    y, x = np.ogrid[:height, :width]
    waves = kit.normal(12, 3, scale=0.2)
    frames = [
        sum(np.sin(np.float32(a * (y - dy)) + np.float32(b * (x - dx) + 30 * phase)) for a, b, phase in waves)
        for dy, dx in ((0, 0), (1.3, -2.1))
    ]
    return kit.case(track, np.stack(frames), tolerance=Tolerance(1e-4, 3e-3))


def diffusion_sampling(kit: Kit) -> Case:
    """Ten DDIM steps of a small U-Net, with group norm and attention, for 16 images of 32 x 32."""
    jnp, nn = kit.jnp, kit.nn
    batch, side, width, steps = kit.size((16, 32, 64, 10), (1, 4, 16, 2))
    signal = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)).astype(np.float32)
    times = np.linspace(999, 0, steps + 1).astype(np.int32)

    def group_norm(x: Array) -> Array:
        return standardize(kit, x.reshape(*x.shape[:3], 8, -1), axes=(1, 2, 4)).reshape(x.shape)

    def residual(block: Tree, x: Array, moment: Array) -> Array:
        inner = convolve(kit, nn.silu(group_norm(x)), block["first"]) + moment @ block["time"]
        inner = convolve(kit, nn.silu(group_norm(inner)), block["second"])
        return inner + (x @ block["skip"] if "skip" in block else x)

    def attend(weights: Tree, x: Array) -> Array:
        queries, keys, values = jnp.split(
            group_norm(x).reshape(batch, -1, x.shape[-1]) @ weights["qkv"], 3, -1
        )
        shares = nn.softmax(jnp.einsum("bqc,bkc->bqk", queries, keys) / math.sqrt(x.shape[-1]))
        return x + (jnp.einsum("bqk,bkc->bqc", shares, values) @ weights["merge"]).reshape(x.shape)

    def predict_noise(weights: Tree, images: Array, time: Array) -> Array:
        phases = time * jnp.exp(-math.log(10000) * jnp.arange(width // 2) / (width // 2))
        moment = perceptron(weights["time"], jnp.concatenate([jnp.sin(phases), jnp.cos(phases)]), nn.silu)
        fine = residual(weights["down"], convolve(kit, images, weights["stem"]), moment)
        coarse = residual(weights["middle"], convolve(kit, fine, weights["halve"], stride=2), moment)
        enlarged = attend(weights, coarse).repeat(2, axis=1).repeat(2, axis=2)
        x = residual(weights["up"], jnp.concatenate([enlarged, fine], axis=-1), moment)
        return convolve(kit, nn.silu(group_norm(x)), weights["head"])

    def generate(weights: Tree, noise: Array) -> Array:
        def denoise(images: Array, step: Tree) -> Tree:
            time, now, then = step
            noise = predict_noise(weights, images, time)
            clean = (images - jnp.sqrt(1 - now) * noise) / jnp.sqrt(now)
            return jnp.sqrt(then) * clean + jnp.sqrt(1 - then) * noise, None

        return kit.lax.scan(denoise, noise, (times[:-1], signal[times[:-1]], signal[times[1:]]))[0]

    def block(inputs: int, outputs: int) -> Tree:
        weights = {"first": kit.filters(3, inputs, outputs), "second": kit.filters(3, outputs, outputs)}
        weights["time"] = kit.matrix(4 * width, outputs)
        return weights if inputs == outputs else weights | {"skip": kit.matrix(inputs, outputs)}

    weights = {
        "time": kit.dense_layers(width, 4 * width, 4 * width),
        "stem": kit.filters(3, 3, width),
        "down": block(width, width),
        "halve": kit.filters(3, width, 2 * width),
        "middle": block(2 * width, 2 * width),
        "qkv": kit.matrix(2 * width, 6 * width),
        "merge": kit.matrix(2 * width, 2 * width),
        "up": block(3 * width, width),
        "head": kit.filters(3, width, 3),
    }
    return kit.case(generate, weights, kit.normal(batch, side, side, 3), tolerance=Tolerance(1e-4, 5e-3))
