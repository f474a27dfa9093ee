"""A scikit-learn estimator as a stage."""

import contextlib
import copy
import importlib
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vktrace.core import dtypes
from vktrace.core.errors import ArgumentError, GraphError, ShapeError
from vktrace.core.source import warn_user
from vktrace.core.tensor import host_data, type_of
from vktrace.core.types import ArrayType
from vktrace.stages._foreign import ForeignModel, LossGradient, is_instance, json_as_array, json_from_array
from vktrace.stages._tables import is_numeric, missing, tidied
from vktrace.stages._values import device_type

_METHODS = ("transform", "predict", "predict_proba")
# Every call of `partial_fit` makes this again.
_REMADE = "_loss_function_"


def _is_plain(value: Any) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"


def _is_text(value: Any) -> bool:
    is_objects = isinstance(value, np.ndarray) and value.dtype.kind in "OU"
    return is_objects and all(isinstance(each, str) for each in value.flat)


def _is_fitted(estimator: Any) -> bool:
    if is_instance(estimator, "sklearn.pipeline", "Pipeline"):
        # A pipeline asks only its last step, which may be one that has nothing to learn.
        return all(_is_fitted(step) for _, step in estimator.steps if step not in (None, "passthrough"))
    try:
        importlib.import_module("sklearn.utils.validation").check_is_fitted(estimator)
    except importlib.import_module("sklearn.exceptions").NotFittedError:
        return False
    return True


class Example(NamedTuple):
    """Some rows as they reach an estimator."""

    x: Any
    target: np.ndarray | None


class ScikitModel(ForeignModel):
    """An estimator. It learns batch by batch if it has `partial_fit`, and otherwise from the whole split.

    `method` is "transform", "predict" or "predict_proba", by default the first that it has. One sample's
    `output_shape` spares the trial fit that finds it where the estimator's settings do not tell it.
    Samples arrive flattened, or as a pandas frame if they came from frames.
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
        # Those of the whole feature set, and those that `predict_proba` has a column for.
        self._classes: np.ndarray | None = None
        self._columns: list[Any] | None = None
        # The width of the rows that it was fitted on here, and the type of its output for one of them.
        self._fitted_on: tuple[int, ArrayType] | None = None
        # The same, for one that came fitted. A checkpoint has it, in case it is loaded without its data.
        self._probed: tuple[int, ArrayType] | None = None

    def output_type(
        self,
        x: ArrayType,
        target: np.ndarray | None,
        example: Callable[[int], Example | None] = lambda most: None,
    ) -> ArrayType:
        if self._is("classifier") and target is not None and len(target):
            self._classes = np.unique(target[~missing(target)])
        remembered = self._fitted_on is not None and self._fitted_on[0] == math.prod(x.shape[1:])
        if remembered or self._is_fitted():
            if remembered and self._fitted_on is not None:
                found = self._fitted_on[1]
            else:
                found = device_type(self.trial(example(2) or Example(np.zeros(x.shape, x.dtype), None)))
                self._probed = math.prod(x.shape[1:]), found
            found = found.with_shape((x.shape[0], *found.shape[1:]))
            if found.dtype in (dtypes.FLOAT32, dtypes.INT32) and not self._predicts_classes():
                found = found.with_dtype(dtypes.default(float if found.dtype == dtypes.FLOAT32 else int))
            # Estimators give [n] for a target of [n, 1], but fitting must not change what consumers get.
            keeps_axis = found.ndim == 1 and self._declares_one_column(target)
            return found.with_shape((*found.shape, 1)) if keeps_axis else found
        dtype = dtypes.default(float)
        if self._predicts_classes() and target is not None:
            dtype = device_type(target).dtype
        elif self.method == "predict" and self._is("clusterer"):
            dtype = dtypes.default(int)
        shape = self._sample_shape(x, target) if self.output_shape is None else self.output_shape
        if shape is None:
            if (rows := example(sys.maxsize)) is None:
                raise GraphError(
                    f"The output shape of {self.estimator!r:.60} is unknown until it is fitted.",
                    "give the graph its data, or use `ScikitModel(estimator, output_shape=...)`.",
                )
            shape = self.trial(rows).shape[1:]
        return ArrayType((x.shape[0], *shape), dtype)

    def trial(self, example: Example) -> np.ndarray:
        """The output for these rows. If it is not fitted yet, a copy is fitted on them and thrown away."""
        try:
            if self._is_fitted():
                return self.predict(example.x)
            with self.borrowed(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return self.fit(*example)
        except (ValueError, TypeError) as error:
            raise ShapeError(f"scikit-learn says: {error}") from error

    @contextlib.contextmanager
    def borrowed(self) -> Iterator[None]:
        # Copies learn, because `get_state` cannot hold trees, and a pipeline learns inside its settings.
        own, learned = dict(vars(self)), dict(vars(self.estimator))
        vars(self.estimator).update(copy.deepcopy(learned))
        try:
            yield
        finally:
            vars(self.estimator).clear()
            vars(self.estimator).update(learned)
            vars(self).update(own)

    def _output_names(self) -> list[str]:
        try:
            return list(self.estimator.get_feature_names_out())
        except (AttributeError, ValueError):
            return []

    def _predicts_classes(self) -> bool:
        return self.method == "predict" and self._is("classifier")

    def _declares_one_column(self, target: np.ndarray | None) -> bool:
        if self.output_shape is not None:
            return tuple(self.output_shape) == (1,)
        follows_target = self.method == "predict" and not self._is("clusterer")
        return follows_target and target is not None and target.shape[1:] == (1,)

    def _sample_shape(self, x: ArrayType, target: np.ndarray | None) -> Sequence[int] | None:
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
        return None

    def predict(self, x: Any) -> np.ndarray:
        if not self._is_fitted():
            raise GraphError(f"{self.estimator!r:.60} has not been fitted.", "call the graph's `fit` first.")
        result = getattr(self.estimator, self.method)(self._rows(x))
        result = tidied(np.asarray(result.toarray() if hasattr(result, "toarray") else result))
        if self.method != "predict_proba" or self._columns is None or result.ndim != 2:
            return result
        known = self.estimator.classes_.tolist()
        if not set(known) < set(self._columns):
            return result
        # A class that it has never seen has no chance.
        widened = np.zeros((len(result), len(self._columns)), result.dtype)
        widened[:, [self._columns.index(each) for each in known]] = result
        return widened

    def fit(self, x: Any, target: np.ndarray | None) -> np.ndarray:
        """Learn from all of these rows at once, and return their output."""
        self.estimator.fit(self._rows(x), target)
        has_one_label = target is not None and target.shape[1:] in ((), (1,))
        self._columns = self._classes.tolist() if self._classes is not None and has_one_label else None
        output = self.predict(x)
        self._fitted_on = math.prod(x.shape[1:]), device_type(output[:1])
        return output

    def train(
        self, x: Any, target: np.ndarray | None, gradient: LossGradient | None, seed: int
    ) -> np.ndarray:
        if self.needs_all_rows:
            return self.fit(x, target)
        if self._classes is not None and not self._is_fitted():
            self.estimator.partial_fit(self._rows(x), target, classes=self._classes)
        else:
            self.estimator.partial_fit(self._rows(x), target)
        return self.predict(x)

    def _rows(self, x: Any) -> Any:
        first = self.estimator
        while is_instance(first, "sklearn.pipeline", "Pipeline"):
            first = first.steps[0][1]
        if type(first).__name__ in ("CountVectorizer", "TfidfVectorizer", "HashingVectorizer"):
            if x.size != len(x):
                raise ShapeError(f"{type(first).__name__} takes one column of text, not {x.shape[1:]}.")
            return np.asarray(x).reshape(-1)
        if isinstance(x, np.ndarray):
            return x.reshape(len(x), -1)
        if hasattr(first, "feature_names_in_") or not self._is_fitted():
            return x
        # It was fitted on an array, and would warn of names.
        x = tidied(x.to_numpy())
        return host_data(x, type_of(x)) if is_numeric(x) else x

    def describe_output(self) -> dict[str, Any] | None:
        """What only fitting has shown, and `build` needs before the learned state is back."""
        if (known := self._fitted_on or self._probed) is None:
            return None
        width, found = known
        return {"inputs": width, "shape": found.shape, "dtype": found.dtype.name, "classes": self._columns}

    def _recall_output(self, described: Mapping[str, Any]) -> None:
        found = ArrayType(tuple(described["shape"]), np.dtype(described["dtype"]))
        self._fitted_on, self._columns = (int(described["inputs"]), found), described["classes"]

    def get_state(self) -> dict[str, np.ndarray]:
        settings = self.estimator.get_params(deep=False)
        learned = {n: x for n, x in vars(self.estimator).items() if n not in settings and n != _REMADE}
        holds_objects = not all(_is_plain(x) or _is_numeric(x) or _is_text(x) for x in learned.values())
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
        arrays |= {f"text/{n}": json_as_array(x.tolist()) for n, x in learned.items() if _is_text(x)}
        return {"plain": json_as_array({n: x for n, x in learned.items() if _is_plain(x)}), **arrays}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        if "unsaved" in state:
            if not self._is_fitted():
                raise GraphError("What it had learned could not be saved.", "hand it in already fitted.")
            return
        learned = json_from_array(state["plain"])
        for path, array in state.items():
            if path != "plain":
                kind, name = path.split("/", 1)
                if kind == "text":
                    learned[name] = np.array(json_from_array(array), object)
                else:
                    learned[name] = np.array(array) if kind == "1" else array[()]
        vars(self.estimator).update(learned)

    def _is(self, kind: str) -> bool:
        return importlib.import_module("sklearn.utils").get_tags(self.estimator).estimator_type == kind

    def _is_fitted(self) -> bool:
        return _is_fitted(self.estimator)
