"""Physics and numerical methods."""

import numpy as np
from cases import Case, Tolerance

from programs.kit import Array, Kit, Tree


def molecular_forces(kit: Kit) -> Case:
    """The gradient of a softened Lennard-Jones energy, over all pairs of 8,192 atoms in a periodic box."""
    jnp, box, cutoff = kit.jnp, 20, 3

    def energy(positions: Array) -> Array:
        offsets = positions[:, None] - positions[None]
        offsets = offsets - box * jnp.round(offsets / box)
        squares = jnp.sum(offsets * offsets, axis=-1) + 0.8
        return jnp.sum(jnp.where(squares < cutoff**2, squares**-6 - squares**-3, 0))

    positions = kit.normal(kit.size(8192, 32), 3, scale=6)
    return kit.case(kit.jax.grad(energy), positions, tolerance=Tolerance(1e-4))


def mandelbrot(kit: Kit) -> Case:
    """The escape times of 2048 x 2048 points, up to 256 steps."""
    jnp = kit.jnp
    side, steps = kit.size((2048, 256), (16, 8))

    def escape_times(real: Array, imaginary: Array) -> Array:
        def iterate(_: Array, state: Tree) -> Tree:
            x, y, count = state
            bounded = x * x + y * y < 4
            next_x = jnp.where(bounded, x * x - y * y + real, x)
            next_y = jnp.where(bounded, 2 * x * y + imaginary, y)
            return next_x, next_y, count + bounded

        return kit.lax.fori_loop(0, steps, iterate, (real, imaginary, jnp.zeros(real.shape, np.int32)))[2]

    plane = np.meshgrid(*(np.linspace(low, low + 3, side, dtype=np.float32) for low in (-2, -1.5)))
    # Orbits at the edge of the set are chaotic. All others must escape at the very same step.
    return kit.case(escape_times, *plane, tolerance=Tolerance(0.0, outliers=0.01))


def conjugate_gradient(kit: Kit) -> Case:
    """Solves a screened Poisson equation on 1024 x 1024 points, until the residual is small."""
    jnp, side = kit.jnp, kit.size(1024, 16)

    def operator(field: Array) -> Array:
        padded = jnp.pad(field, 1)
        return 4.01 * field - padded[:-2, 1:-1] - padded[2:, 1:-1] - padded[1:-1, :-2] - padded[1:-1, 2:]

    def improve(state: Tree) -> Tree:
        solution, residual, direction, error = state
        image = operator(direction)
        distance = error / jnp.vdot(direction, image)
        residual = residual - distance * image
        new_error = jnp.vdot(residual, residual)
        return solution + distance * direction, residual, residual + new_error / error * direction, new_error

    def solve(source: Array) -> Array:
        start = source * 0, source, source, jnp.vdot(source, source)
        return kit.lax.while_loop(lambda state: state[3] > 1e-8 * source.size, improve, start)[0]

    return kit.case(solve, kit.normal(side, side), tolerance=Tolerance(2e-4, 2e-3))


def lattice_boltzmann(kit: Kit) -> Case:
    """Twenty steps of a D2Q9 fluid on 1024 x 1024 cells."""
    jnp = kit.jnp
    side, steps = kit.size((1024, 20), (8, 2))
    moves = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1), (1, 1), (-1, 1), (-1, -1), (1, -1)]
    directions = np.array(moves, np.float32)
    at_rest = np.array([16, 4, 4, 4, 4, 1, 1, 1, 1], np.float32) / 36

    def collide_and_stream(_: Array, populations: Array) -> Array:
        density = populations.sum(-1, keepdims=True)
        velocity = jnp.einsum("xyq,qd->xyd", populations, directions, precision="highest") / density
        along = jnp.einsum("xyd,qd->xyq", velocity, directions, precision="highest")
        speed_squared = (velocity * velocity).sum(-1, keepdims=True)
        equilibrium = at_rest * density * (1 + 3 * along + 4.5 * along**2 - 1.5 * speed_squared)
        relaxed = populations + 1.2 * (equilibrium - populations)
        return jnp.stack([jnp.roll(relaxed[..., n], move, (0, 1)) for n, move in enumerate(moves)], axis=-1)

    def flow(populations: Array) -> Array:
        return kit.lax.fori_loop(0, steps, collide_and_stream, populations)

    return kit.case(flow, at_rest * (1 + kit.normal(side, side, 9, scale=0.01)), tolerance=Tolerance(1e-5))


def ode_ensemble(kit: Kit) -> Case:
    """A thousand Runge-Kutta steps of each of 65,536 Lorenz systems, below the onset of chaos."""
    systems, steps = kit.size((65536, 1000), (8, 4))
    dt = 0.002

    def slope(point: Array) -> Array:
        dx = 10 * (point[1] - point[0])
        dy = point[0] * (14 - point[2]) - point[1]
        dz = point[0] * point[1] - 8 / 3 * point[2]
        return kit.jnp.array([dx, dy, dz])

    def advance(point: Array, _: None) -> tuple[Array, None]:
        first = slope(point)
        second = slope(point + dt / 2 * first)
        third = slope(point + dt / 2 * second)
        fourth = slope(point + dt * third)
        return point + dt / 6 * (first + 2 * second + 2 * third + fourth), None

    def integrate(start: Array) -> Array:
        return kit.lax.scan(advance, start, None, length=steps)[0]

    # A path that grazes the saddle at the origin magnifies rounding errors.
    return kit.case(
        kit.jax.vmap(integrate), kit.normal(systems, 3), tolerance=Tolerance(1e-4, outliers=0.002)
    )
