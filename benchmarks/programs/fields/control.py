"""Reinforcement learning and robotics."""

import math

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree
from programs.networks import perceptron


def ppo_pendulum(kit: Kit) -> Case:
    """Rolls a Gaussian policy out in 2,048 pendulums, estimates advantages, and takes PPO's gradient."""
    jax, jnp, lax, random = kit.jax, kit.jnp, kit.lax, kit.random
    environments, horizon, width = kit.size((2048, 64, 64), (8, 4, 8))
    dt, discount, trace_decay = 0.05, 0.99, 0.95

    def observe(state: Array) -> Array:
        return jnp.array([jnp.cos(state[0]), jnp.sin(state[0]), state[1] / 8])

    def swing(state: Array, action: Array) -> Tree:
        angle, speed = state
        torque = jnp.clip(action[0], -2, 2)
        from_upright = (angle + math.pi) % (2 * math.pi) - math.pi
        reward = -(from_upright**2 + 0.1 * speed**2 + 0.001 * torque**2)
        speed = jnp.clip(speed + (15 * jnp.sin(angle) + 3 * torque) * dt, -8, 8)
        return jnp.array([angle + speed * dt, speed]), reward

    def evaluate(weights: Tree, seen: Array) -> Tree:
        return perceptron(weights["actor"], seen, jnp.tanh), perceptron(weights["critic"], seen, jnp.tanh)[
            ..., 0
        ]

    def log_likelihood(weights: Tree, means: Array, actions: Array) -> Array:
        scaled = (actions - means) * jnp.exp(-weights["log_spread"])
        return jnp.sum(-0.5 * scaled**2 - weights["log_spread"] - 0.5 * math.log(2 * math.pi), axis=-1)

    def loss(
        weights: Tree, seen: Array, actions: Array, old: Array, advantages: Array, returns: Array
    ) -> Array:
        means, values = evaluate(weights, seen)
        ratios = jnp.exp(log_likelihood(weights, means, actions) - old)
        advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
        gain = jnp.minimum(ratios * advantages, jnp.clip(ratios, 0.8, 1.2) * advantages)
        return 0.5 * jnp.mean((values - returns) ** 2) - gain.mean()

    def update(weights: Tree, states: Array, key: Array) -> Tree:
        def act(states: Array, key: Array) -> Tree:
            seen = jax.vmap(observe)(states)
            means, values = evaluate(weights, seen)
            actions = means + jnp.exp(weights["log_spread"]) * random.normal(key, means.shape)
            states, rewards = jax.vmap(swing)(states, actions)
            return states, (seen, actions, log_likelihood(weights, means, actions), values, rewards)

        def look_back(later: Tree, step: Tree) -> Tree:
            (advantage, next_value), (value, reward) = later, step
            advantage = reward + discount * next_value - value + discount * trace_decay * advantage
            return (advantage, value), advantage

        states, (seen, actions, old, values, rewards) = lax.scan(act, states, random.split(key, horizon))
        _, last = evaluate(weights, jax.vmap(observe)(states))
        _, advantages = lax.scan(look_back, (jnp.zeros_like(last), last), (values, rewards), reverse=True)
        slopes = jax.grad(loss)(weights, seen, actions, old, advantages, advantages + values)
        return rewards.sum(axis=0), slopes["critic"], (slopes["actor"], slopes["log_spread"])

    weights = {name: kit.dense_layers(3, width, width, 1) for name in ("actor", "critic")}
    weights["log_spread"] = np.zeros(1, np.float32)
    states = kit.uniform(environments, 2, low=-1) * np.array([math.pi, 1], np.float32)
    # A pendulum that nearly balances may fall either way. The actor's gradient is a mean that nearly cancels.
    tolerances = [
        Tolerance(1e-4, 3e-3, outliers=0.02),
        Tolerance(1e-3, 1e-2),
        Tolerance(1e-3, 2e-2, pooled=True),
    ]
    return kit.case(update, weights, states, random.PRNGKey(0), tolerance=tolerances)


def inverse_kinematics(kit: Kit) -> Case:
    """Forty steps of gradient descent bring a seven-jointed arm towards each of 16,384 goals."""
    jax, jnp = kit.jax, kit.jnp
    goals, steps = kit.size((16384, 40), (4, 2))
    # Each link's offset along its joint's axis, and its twist: the Denavit-Hartenberg convention.
    offsets = (0.34, 0.0, 0.4, 0.0, 0.4, 0.0, 0.126)
    twists = [quarters * math.pi / 2 for quarters in (-1, 1, 1, -1, -1, 1, 0)]

    def link(angle: Array, offset: float, twist: float) -> Array:
        cos, sin, cos_twist, sin_twist = jnp.cos(angle), jnp.sin(angle), math.cos(twist), math.sin(twist)
        return jnp.array(
            [
                [cos, -sin * cos_twist, sin * sin_twist, 0.0],
                [sin, cos * cos_twist, -cos * sin_twist, 0.0],
                [0.0, sin_twist, cos_twist, offset],
                [0.0, 0.0, 0.0, 1.0],
            ]
        )

    def miss(angles: Array, goal: Array) -> Array:
        pose = jnp.eye(4)
        for joint, (offset, twist) in enumerate(zip(offsets, twists, strict=True)):
            pose = pose @ link(angles[joint], offset, twist)
        # The tool should also point down.
        return jnp.sum((pose[:3, 3] - goal) ** 2) + 0.05 * (1 + pose[2, 2])

    def solve(angles: Array, goal: Array) -> Array:
        def descend(_: Array, angles: Array) -> Array:
            return jnp.clip(angles - 0.4 * jax.grad(miss)(angles, goal), -2.9, 2.9)

        return kit.lax.fori_loop(0, steps, descend, angles)

    starts = np.array([0, 0.6, 0, -1.2, 0, 0.9, 0], np.float32) + kit.normal(goals, 7, scale=0.1)
    places = np.array([0.5, 0, 0.35], np.float32) + kit.uniform(goals, 3, low=-0.2, high=0.2)
    return kit.case(jax.vmap(solve), starts, places, tolerance=Tolerance(2e-5, 5e-3))
