"""Bayesian inference."""

from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree


def hmc_chains(kit: Kit) -> Case:
    """Twenty draws from each of 256 Hamiltonian chains, for a logistic regression."""
    jax, jnp, lax, random = kit.jax, kit.jnp, kit.lax, kit.random
    chains, draws, observations = kit.size((256, 20, 1000), (2, 2, 20))
    dimensions, dt = 25, 0.01
    features = jnp.asarray(kit.normal(observations, dimensions))
    outcomes = jnp.asarray(kit.integers(observations, below=2))

    def log_density(position: Array) -> Array:
        prior = -0.5 * position @ position
        return prior + jnp.sum(outcomes * (features @ position) - kit.nn.softplus(features @ position))

    def leapfrog(_: Array, state: Tree) -> Tree:
        position, momentum = state
        momentum = momentum + dt / 2 * jax.grad(log_density)(position)
        position = position + dt * momentum
        return position, momentum + dt / 2 * jax.grad(log_density)(position)

    def draw(position: Array, key: Array) -> Tree:
        momentum_key, choice_key = random.split(key)
        momentum = random.normal(momentum_key, position.shape)
        proposal, final = lax.fori_loop(0, 10, leapfrog, (position, momentum))
        gain = log_density(proposal) - final @ final / 2 - log_density(position) + momentum @ momentum / 2
        position = jnp.where(jnp.log(random.uniform(choice_key)) < gain, proposal, position)
        return position, position

    def chain(start: Array, key: Array) -> Array:
        return lax.scan(draw, start, random.split(key, draws))[1]

    starts, keys = kit.normal(chains, dimensions, scale=0.1), random.split(random.PRNGKey(2), chains)
    # Rounding decides whether a few proposals are accepted.
    return kit.case(jax.vmap(chain), starts, keys, tolerance=Tolerance(1e-4, 3e-3, outliers=0.03))
