"""Finance, statistics and optimal transport."""

import math

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree


def basket_greeks(kit: Kit) -> Case:
    """The Monte Carlo price, deltas and vegas of an Asian call on ten correlated stocks."""
    jnp, random = kit.jnp, kit.random
    paths, weeks = kit.size((200_000, 52), (64, 4))
    stocks, rate, strike, dt = 10, 0.03, 100.0, 1 / weeks
    mixing = np.linalg.cholesky(0.6 * np.eye(stocks) + 0.4).astype(np.float32)

    def price(spots: Array, volatilities: Array, key: Array) -> Array:
        def week(prices: Array, key: Array) -> Tree:
            shocks = random.normal(key, (paths, stocks)) @ mixing.T
            drift = (rate - 0.5 * volatilities**2) * dt
            prices = prices * jnp.exp(drift + volatilities * math.sqrt(dt) * shocks)
            return prices, prices.mean(axis=1)

        _, baskets = kit.lax.scan(week, jnp.tile(spots, (paths, 1)), random.split(key, weeks))
        return math.exp(-rate) * jnp.maximum(baskets.mean(axis=0) - strike, 0).mean()

    market = kit.uniform(stocks, low=90, high=110), kit.uniform(stocks, low=0.15, high=0.4)
    greeks = kit.jax.value_and_grad(price, argnums=(0, 1))
    return kit.case(greeks, *market, random.PRNGKey(0), tolerance=Tolerance(2e-4, 3e-3))


def bootstrap_gini(kit: Kit) -> Case:
    """A confidence interval for the Gini coefficient of 20,000 incomes, from 2,000 resamples."""
    jnp, random = kit.jnp, kit.random
    households, resamples = kit.size((20_000, 2000), (50, 20))

    def gini(incomes: Array) -> Array:
        lorenz = jnp.cumsum(jnp.sort(incomes)) / incomes.sum()
        return 1 + (1 - 2 * lorenz.sum()) / households

    def interval(incomes: Array, key: Array) -> Tree:
        def replicate(key: Array) -> Array:
            return gini(random.choice(key, incomes, (households,)))

        estimates = kit.jax.vmap(replicate)(random.split(key, resamples))
        return jnp.percentile(estimates, jnp.array([2.5, 97.5])), estimates

    incomes = np.exp(kit.normal(households, scale=0.8))
    return kit.case(interval, incomes, random.PRNGKey(0), tolerance=Tolerance(2e-5))


def sinkhorn(kit: Kit) -> Case:
    """Entropic transport between two clouds of 4,096 cells with 50 features, in the log domain."""
    jnp, logsumexp = kit.jnp, kit.nn.logsumexp
    cells, rounds = kit.size((4096, 50), (24, 3))
    epsilon, log_mass = 0.05, -math.log(cells)

    def transport(sources: Array, targets: Array) -> Tree:
        cost = (sources**2).sum(1)[:, None] + (targets**2).sum(1)[None, :] - 2 * sources @ targets.T
        cost = cost / cost.mean()

        def balance(_: Array, potentials: Tree) -> Tree:
            f, g = potentials
            f = epsilon * (log_mass - logsumexp((g[None, :] - cost) / epsilon, axis=1))
            g = epsilon * (log_mass - logsumexp((f[:, None] - cost) / epsilon, axis=0))
            return f, g

        f, g = kit.lax.fori_loop(0, rounds, balance, (jnp.zeros(cells), jnp.zeros(cells)))
        plan = jnp.exp((f[:, None] + g[None, :] - cost) / epsilon)
        return jnp.sum(plan * cost), plan @ targets / plan.sum(axis=1, keepdims=True)

    clouds = kit.normal(cells, 50), kit.normal(cells, 50, scale=1.2) + 0.3
    return kit.case(transport, *clouds, tolerance=Tolerance(1e-4, 3e-3))
