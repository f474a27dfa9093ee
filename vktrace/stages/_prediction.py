"""A node's outputs for many rows, gathered batch by batch on the host."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from vktrace import tree
from vktrace.core.errors import GraphError, ShapeError
from vktrace.stages._data import Batch, FeatureSet, Sampler
from vktrace.stages._engine import Batches, Engine
from vktrace.stages._epochs import Source
from vktrace.stages._programs import Part
from vktrace.stages._routing import value_along
from vktrace.stages._wiring import Reference


def _of_split(part: Part, split: str | None, size: int, data: Any) -> Iterator[Batches]:
    sets = [node for node in part.nodes if isinstance(node, FeatureSet)]
    source = Source(part.topology, Sampler("predict", sets, size, split=split, shuffle=False), data)
    return map(source.batch, source.draw(0))


def _of_new_rows(engine: Engine, part: Part, rows: Any, size: int) -> Iterator[Batches]:
    by_set = isinstance(rows, Mapping) and rows and all(isinstance(x, Batch) for x in rows.values())
    batches = engine.by_feature_set(part, rows if by_set or isinstance(rows, Batch) else Batch(rows))
    if len(counts := {len(batch) for batch in batches.values()}) > 1:
        raise ShapeError(f"The batches have different numbers of rows: {sorted(counts)}.")
    for start in range(0, counts.pop(), size):
        yield {key: batch._sliced(slice(start, start + size)) for key, batch in batches.items()}


def predict(engine: Engine, reference: Reference, rows: Any, size: int, data: Any) -> Any:
    node = engine.topology[reference]
    part = engine.part([node], training=False)
    if rows is None or isinstance(rows, str):
        batches = _of_split(part, rows, size, data)
    elif data is None:
        batches = _of_new_rows(engine, part, rows, size)
    else:
        raise GraphError("`data` holds the split to predict, so it cannot go with new rows.")
    pieces = []
    for batch in batches:
        value = engine.forward(part, batch)[node.label].value
        pieces.append(tree.map(np.asarray, value_along(reference, engine.topology, {node.id: value})))
    return tree.map(lambda *xs: np.concatenate(xs), *pieces)
