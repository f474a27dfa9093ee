"""One PPO update on a batch of self-resetting corridor environments."""

from collections import namedtuple

import jax
import jax.numpy as jnp
from jax import lax, random

Transition = namedtuple("Transition", "state action log_prob reward done")
CELLS = 5


def environment(state, action):
    moves = [lambda s: s - 1, lambda s: s, lambda s: s + 1]
    state = lax.switch(action, moves, state).clip(0, CELLS - 1)
    done = state == CELLS - 1
    return jnp.where(done, 2, state), jnp.where(done, 1.0, -0.05), done


def rollout(params, key):
    def act(carry, _):
        state, key = carry
        key, action_key, episode_key = random.split(key, 3)
        action = random.categorical(action_key, params["logits"][state])
        following, reward, done = environment(state, action)
        log_prob = jax.nn.log_softmax(params["logits"][state])[action]
        key = jnp.where(done, episode_key, key)
        return (following, key), Transition(state, action, log_prob, reward, done)

    return lax.scan(act, (2, key), length=12)[1]


def returns(rewards, dones):
    def back(future, step):
        total = step[0] + 0.9 * future * (1 - step[1])
        return total, total

    return lax.scan(back, jnp.zeros(rewards.shape[1:]), (rewards, dones), reverse=True)[1]


def objective(params, batch, target):
    value = params["value"][batch.state]
    advantage = lax.stop_gradient(target - value)
    advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    log_probs = jax.nn.log_softmax(params["logits"])[batch.state]
    ratio = jnp.exp(jnp.take_along_axis(log_probs, batch.action[..., None], -1).squeeze(-1) - batch.log_prob)
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 0.8, 1.2) * advantage)
    entropy = jax.scipy.special.entr(jnp.exp(log_probs)).sum(-1)
    return jnp.mean(0.5 * (value - target) ** 2 - gain - 0.01 * entropy)


@jax.jit
def update(params, key):
    batch = jax.vmap(rollout, in_axes=(None, 0), out_axes=1)(params, random.split(key, 4))
    data = batch, returns(batch.reward, batch.done)
    order = random.permutation(key, 48)[:32]
    data = jax.tree_util.tree_map(lambda x: x.reshape((-1, *x.shape[2:]))[order], data)
    return batch, jax.grad(objective)(params, *data)


def main():
    params = {"logits": jnp.tile(jnp.array([0.0, 0.1, 0.7]), (CELLS, 1)), "value": jnp.linspace(0, 1, CELLS)}
    return update(params, random.key(1))
