"""Black-Scholes prices and Greeks, implied volatility, and a Monte Carlo barrier option."""

import math

import jax
import jax.numpy as jnp
from jax import grad, jit, vmap
from jax.scipy.special import erfc
from jax.scipy.stats import norm


def call(spot, strike, volatility, years=1.0, rate=0.03):
    spread = volatility * math.sqrt(years)
    d = (jnp.log(spot / strike) + rate * years) / spread + spread / 2
    return spot * norm.cdf(d) - strike * math.exp(-rate * years) * erfc((spread - d) / math.sqrt(2)) / 2


def implied(price, strike):
    def newton(volatility, _):
        value, vega = jax.value_and_grad(call, argnums=2)(1.0, strike, volatility)
        return volatility - (value - price) / vega, None

    return jax.lax.scan(newton, 0.4, xs=None, length=5)[0]


def barrier(key):
    path = jnp.cumprod(1 + 0.05 * jax.random.normal(key, (16,), dtype=jnp.float32))
    drawdown = 1 - path / jax.lax.cummax(path)
    return jnp.maximum(path[-1] - 1, 0) * jnp.all(path < 1.3), drawdown.max()


@jit
def report(strikes, key):
    prices = call(1.0, strikes, 0.25)
    gamma = vmap(grad(grad(call)), (None, 0, None))(1.0, strikes, 0.25)
    return (
        prices,
        gamma,
        vmap(implied)(prices, strikes),
        jax.lax.map(barrier, jax.random.split(key, 10), batch_size=4),
    )


def main():
    return jax.block_until_ready(report(jnp.linspace(0.8, 1.2, num=5), jax.random.key(42)))
