"""Variational inference for a coin's bias and a Gaussian latent, with a model class that is a pytree."""

import jax
import jax.numpy as jnp
from jax.scipy.special import betaln, digamma, expit, logit, ndtri
from jax.tree_util import keystr, register_pytree_node_class, tree_flatten_with_path


@register_pytree_node_class
class Beta:
    def __init__(self, a, b):
        self.a, self.b = a, b

    def tree_flatten(self):
        return (self.a, self.b), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)

    def expected_logs(self):
        return digamma(jnp.array([self.a, self.b])) - digamma(self.a + self.b)

    def entropy(self):
        return betaln(self.a, self.b) - jnp.array([self.a - 1, self.b - 1]) @ self.expected_logs()


def bound(posterior, key):
    coin, (mean, raw_scale) = posterior["coin"], posterior["latent"]
    scale = jax.nn.softplus(raw_scale)
    z = mean + scale * ndtri(jax.random.uniform(key, (16,), minval=0.01, maxval=0.99))
    latent = jnp.mean(jnp.log(expit(z + logit(0.3))) - z**2 / 2) + jnp.log(scale)
    return jnp.array([7, 3]) @ coin.expected_logs() + coin.entropy() + latent


def main():
    posterior = {"coin": Beta(2.0, 3.5), "latent": (0.1, -0.5)}
    value, grads = jax.jit(jax.value_and_grad(bound))(posterior, jax.random.key(0))
    for path, leaf in tree_flatten_with_path(grads)[0]:
        print(keystr(path), f"{leaf:.2f}")
    return value, grads
