"""Optimisers, schedules and losses, with Optax's names and its `init` and `update` form."""

from vktrace.optim._base import GradientTransformation, apply_updates, chain
from vktrace.optim._losses import (
    absolute_error,
    accuracy,
    huber_loss,
    l2_loss,
    sigmoid_binary_cross_entropy,
    softmax_cross_entropy,
    softmax_cross_entropy_with_integer_labels,
    squared_error,
)
from vktrace.optim._optimizers import adam, adamw, clip, clip_by_global_norm, global_norm, sgd
from vktrace.optim._schedules import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    linear_schedule,
    piecewise_constant_schedule,
    warmup_cosine_decay_schedule,
)

__all__ = [
    "GradientTransformation",
    "absolute_error",
    "accuracy",
    "adam",
    "adamw",
    "apply_updates",
    "chain",
    "clip",
    "clip_by_global_norm",
    "constant_schedule",
    "cosine_decay_schedule",
    "exponential_decay",
    "global_norm",
    "huber_loss",
    "l2_loss",
    "linear_schedule",
    "piecewise_constant_schedule",
    "sgd",
    "sigmoid_binary_cross_entropy",
    "softmax_cross_entropy",
    "softmax_cross_entropy_with_integer_labels",
    "squared_error",
    "warmup_cosine_decay_schedule",
]
