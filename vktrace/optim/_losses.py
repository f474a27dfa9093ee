"""Losses. Each gives one value for each element or sample, and leaves the averaging to its caller."""

from typing import Any

import vktrace.numpy as jnp
from vktrace import nn
from vktrace.core import dtypes
from vktrace.core.errors import DTypeError, ShapeError
from vktrace.core.tensor import type_of
from vktrace.ops.complex import is_complex, squared_magnitude
from vktrace.ops.promotion import cast, common_dtype, inexact, wide_float, widened


def _require_same_shape(name: str, predictions: Any, targets: Any) -> None:
    # Broadcasting [n, 1] against [n] would compare every prediction with every target.
    if type_of(predictions).shape != type_of(targets).shape:
        raise ShapeError(
            f"{name} needs predictions and targets of one shape, "
            f"but got {type_of(predictions)} and {type_of(targets)}."
        )


def _error(name: str, predictions: Any, targets: Any) -> Any:
    if targets is None:
        return jnp.asarray(predictions)
    _require_same_shape(name, predictions, targets)
    # Differences of unsigned integers would wrap around.
    return jnp.subtract(jnp.multiply(predictions, 1.0), targets)


def _require_labels(name: str, logits: Any, labels: Any) -> None:
    if type_of(labels).dtype not in dtypes.INTEGERS:
        raise DTypeError(f"{name} needs integer labels, but got {type_of(labels)}.")
    if not type_of(logits).ndim or type_of(logits).shape[:-1] != type_of(labels).shape:
        raise ShapeError(
            f"{name} needs one label for each row of logits, but got {type_of(logits)} and {type_of(labels)}."
        )


def _rounded(loss: Any, *operands: Any) -> Any:
    """A loss that was worked out in at least 32 bits, in the dtype of its operands."""
    return cast(loss, inexact(common_dtype(*operands)[0]))


def squared_error(predictions: Any, targets: Any = None) -> Any:
    """`abs(predictions - targets) ** 2`."""
    error = _error("squared_error", predictions, targets)
    return squared_magnitude(error) if is_complex(error) else jnp.square(error)


def l2_loss(predictions: Any, targets: Any = None) -> Any:
    """Half the squared error."""
    error = _error("l2_loss", predictions, targets)
    return (0.5 * error * error.conj()).real


def absolute_error(predictions: Any, targets: Any = None) -> Any:
    """`abs(predictions - targets)`."""
    return jnp.abs(_error("absolute_error", predictions, targets))


def huber_loss(predictions: Any, targets: Any = None, *, delta: float = 1.0) -> Any:
    """Half the squared error up to an error of `delta`, and a straight line beyond."""
    size = jnp.abs(_error("huber_loss", predictions, targets))
    return jnp.where(size <= delta, 0.5 * size * size, delta * (size - 0.5 * delta))


def sigmoid_binary_cross_entropy(logits: Any, labels: Any) -> Any:
    """The cross entropy of each logit against a label, or a probability, from 0 to 1."""
    _require_same_shape("sigmoid_binary_cross_entropy", logits, labels)
    x, labels = widened(logits), widened(labels)
    return _rounded(-labels * nn.log_sigmoid(x) - (1 - labels) * nn.log_sigmoid(-x), logits)


def softmax_cross_entropy(logits: Any, labels: Any) -> Any:
    """The cross entropy of each row of logits against a row of probabilities."""
    _require_same_shape("softmax_cross_entropy", logits, labels)
    logs, shares = nn.log_softmax(widened(logits)), widened(labels)
    # A class that is masked with -inf, and has no probability, contributes nothing.
    logs = jnp.where((shares == 0) & ~jnp.isfinite(logs), 0.0, logs)
    return _rounded(-jnp.sum(shares * logs, axis=-1), logits, labels)


def softmax_cross_entropy_with_integer_labels(logits: Any, labels: Any) -> Any:
    """The cross entropy of each row of logits against a class number. One out of range gives NaN."""
    _require_labels("softmax_cross_entropy_with_integer_labels", logits, labels)
    classes, labels = type_of(logits).shape[-1], jnp.asarray(labels, jnp.int32)
    chosen = jnp.where(labels[..., None] == jnp.arange(classes), nn.log_softmax(widened(logits)), 0.0)
    return _rounded(jnp.where((labels >= 0) & (labels < classes), -jnp.sum(chosen, axis=-1), jnp.nan), logits)


def accuracy(logits: Any, labels: Any) -> Any:
    """1.0 for each row whose largest logit is its label's, and 0.0 for the others. It has no gradient."""
    _require_labels("accuracy", logits, labels)
    if type_of(logits).shape[-1] < 2:
        raise ShapeError(
            f"accuracy needs a logit for each of two or more classes, but got {type_of(logits)}.",
            "with one logit for two classes, use `(logits > 0) == labels`.",
        )
    # argmax picks a NaN, so a model that has diverged would be right about every label 0.
    hits = (jnp.argmax(logits, axis=-1) == labels) & ~jnp.isnan(logits).any(axis=-1)
    return hits.astype(wide_float(type_of(logits).dtype))
