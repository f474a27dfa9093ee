"""A scikit-learn estimator as a stage."""

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, GraphError, ShapeError
from vktrace.core.source import warn_user
from vktrace.core.tensor import type_of
from vktrace.core.types import ArrayType
from vktrace.stages._foreign import ForeignModel, LossGradient, is_instance, json_as_array, json_from_array

_METHODS = ("transform", "predict", "predict_proba")
# Every call of `partial_fit` makes this again.
_REMADE = "_loss_function_"


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


class ScikitModel(ForeignModel):
    """An estimator. It learns batch by batch if it has `partial_fit`, and otherwise from the whole split.

    `method` is "transform", "predict" or "predict_proba", by default the first that it has. Give one
    sample's `output_shape` where the estimator's settings do not tell it. Samples arrive flattened.
    """

    backend = "scikit-learn"

    def __init__(
        self, estimator: Any, method: str | None = None, output_shape: Sequence[int] | None = None
    ) -> None:
        offered = [name for name in _METHODS if hasattr(estimator, name)]
        if not offered or (method is not None and method not in offered):
            raise ArgumentError(
                f"{estimator!r:.60} offers {offered}, but a stage needs {method or _METHODS}."
            )
        self.estimator, self.method, self.output_shape = estimator, method or offered[0], output_shape
        self.needs_all_rows = not hasattr(estimator, "partial_fit")
        self._classes: np.ndarray | None = None

    def output_type(self, x: ArrayType, target: np.ndarray | None) -> ArrayType:
        if self._is("classifier") and target is not None and len(target):
            self._classes = np.unique(target)
        if self._is_fitted():
            try:
                found = type_of(self.predict(np.zeros(x.shape, x.dtype)))
            except ValueError as error:
                raise ShapeError(f"scikit-learn says: {error}") from error
            if found.dtype in (dtypes.FLOAT32, dtypes.INT32) and not self._predicts_classes():
                found = found.with_dtype(dtypes.default(float if found.dtype == dtypes.FLOAT32 else int))
            # Estimators give [n] for a target of [n, 1], but fitting must not change what consumers get.
            keeps_axis = found.ndim == 1 and self._declares_one_column(target)
            return found.with_shape((*found.shape, 1)) if keeps_axis else found
        dtype = dtypes.default(float)
        if self._predicts_classes() and target is not None:
            dtype = type_of(target).dtype
        elif self.method == "predict" and self._is("clusterer"):
            dtype = dtypes.default(int)
        shape = self._sample_shape(x, target) if self.output_shape is None else self.output_shape
        return ArrayType((x.shape[0], *shape), dtype)

    def _predicts_classes(self) -> bool:
        return self.method == "predict" and self._is("classifier")

    def _declares_one_column(self, target: np.ndarray | None) -> bool:
        if self.output_shape is not None:
            return tuple(self.output_shape) == (1,)
        follows_target = self.method == "predict" and not self._is("clusterer")
        return follows_target and target is not None and target.shape[1:] == (1,)

    def _sample_shape(self, x: ArrayType, target: np.ndarray | None) -> tuple[int, ...]:
        if self.method == "transform":
            if is_instance(self.estimator, "sklearn.base", "OneToOneFeatureMixin"):
                return (x.size // x.shape[0],)
            for setting in ("n_components", "n_clusters"):
                if isinstance(width := getattr(self.estimator, setting, None), int):
                    return (width,)
        elif self.method == "predict_proba" and self._classes is not None:
            return self._classes.shape
        elif self.method == "predict" and self._is("clusterer"):
            return ()
        elif self.method == "predict" and target is not None:
            return target.shape[1:]
        raise GraphError(
            f"The output shape of {self.estimator!r:.60} is unknown until it is fitted.",
            "select exactly one target column for it, or use `ScikitModel(estimator, output_shape=...)`.",
        )

    def predict(self, x: np.ndarray) -> np.ndarray:
        if not self._is_fitted():
            raise GraphError(f"{self.estimator!r:.60} has not been fitted.", "call the graph's `fit` first.")
        result = getattr(self.estimator, self.method)(x.reshape(len(x), -1))
        return np.asarray(result.toarray() if hasattr(result, "toarray") else result)

    def train(
        self, x: np.ndarray, target: np.ndarray | None, gradient: LossGradient | None, seed: int
    ) -> np.ndarray:
        rows = x.reshape(len(x), -1)
        if self.needs_all_rows:
            self.estimator.fit(rows, target)
        elif self._classes is not None and not self._is_fitted():
            self.estimator.partial_fit(rows, target, classes=self._classes)
        else:
            self.estimator.partial_fit(rows, target)
        return self.predict(x)

    def get_state(self) -> dict[str, np.ndarray]:
        settings = self.estimator.get_params(deep=False)
        learned = {n: x for n, x in vars(self.estimator).items() if n not in settings and n != _REMADE}
        holds_objects = not all(_is_plain(x) or _is_numeric(x) for x in learned.values())
        # A pipeline learns inside the estimators that are its settings.
        nested = any("__" in name for name in self.estimator.get_params())
        if self._is_fitted() and (holds_objects or nested):
            warn_user(
                f"What {self.estimator!r:.60} has learned cannot be saved without pickle. "
                "Keep the estimator yourself, and hand it to `load` already fitted."
            )
            return {"unsaved": np.zeros(0, np.uint8)}
        arrays = {
            f"{type(x) is np.ndarray:d}/{n}": np.asarray(x) for n, x in learned.items() if _is_numeric(x)
        }
        return {"plain": json_as_array({n: x for n, x in learned.items() if _is_plain(x)}), **arrays}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if "unsaved" in state:
            if not self._is_fitted():
                raise GraphError("What it had learned could not be saved.", "hand it in already fitted.")
            return
        learned = json_from_array(state["plain"])
        for path, array in state.items():
            if path != "plain":
                is_array, name = path.split("/", 1)
                learned[name] = np.array(array) if is_array == "1" else array[()]
        vars(self.estimator).update(learned)

    def _is(self, kind: str) -> bool:
        return importlib.import_module("sklearn.utils").get_tags(self.estimator).estimator_type == kind

    def _is_fitted(self) -> bool:
        try:
            importlib.import_module("sklearn.utils.validation").check_is_fitted(self.estimator)
        except importlib.import_module("sklearn.exceptions").NotFittedError:
            return False
        return True
