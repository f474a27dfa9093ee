"""Values for `checkpoint(policy=)`, as in `jax.checkpoint_policies`. No policy changes a result.

`everything_saveable` turns the checkpoint off. The others permit values to be kept, but none is.
"""

from vktrace.transforms.rematerialize import Policy

__all__ = [
    "checkpoint_dots",
    "checkpoint_dots_with_no_batch_dims",
    "dots_saveable",
    "dots_with_no_batch_dims_saveable",
    "everything_saveable",
    "nothing_saveable",
]

everything_saveable = Policy.EVERYTHING
nothing_saveable = Policy.NOTHING
dots_saveable = checkpoint_dots = Policy.PRODUCTS
dots_with_no_batch_dims_saveable = checkpoint_dots_with_no_batch_dims = Policy.UNBATCHED_PRODUCTS
