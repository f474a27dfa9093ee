"""From StableHLO, which JAX hands to a back end, to a vktrace graph.

`parsing` reads a module into plain records, and `operation` runs those under a trace, each by its rule in
`registry`. The other modules hold the rules, one subject each, and importing them registers those.
"""

from vktrace.jax_plugin._translation import (  # noqa: F401
    callbacks,
    chlo,
    constants,
    control,
    convolution,
    decompositions,
    dynamic,
    elementwise,
    fourier,
    indexing,
    loops,
    normalization,
    pooling,
    products,
    randomness,
    reductions,
    rounding,
    shapes,
    sharding,
    sorting,
    sweeps,
    whole,
)
from vktrace.jax_plugin._translation.module import Signature, Translation, translate
from vktrace.jax_plugin._translation.placements import ON_DEVICE, Placement

__all__ = ["ON_DEVICE", "Placement", "Signature", "Translation", "translate"]
