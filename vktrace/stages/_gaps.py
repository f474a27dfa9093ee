"""The first missing value of a batch. It is no error if a user's function or loss deals with it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from vktrace import tree
from vktrace.core.errors import GraphError
from vktrace.stages._routing import blaming
from vktrace.stages._values import has_nan
from vktrace.stages._wiring import Node


class Gaps:
    def __init__(self) -> None:
        self.first: tuple[Node, GraphError] | None = None

    def in_node(self, node: Node) -> Callable[[GraphError], None]:
        def note(error: GraphError) -> None:
            self.first = self.first or (node, error)

        return note

    def raise_if(self, does_harm: Callable[[], Any]) -> None:
        if self.first and does_harm():
            with blaming(self.first[0]):
                raise self.first[1]

    def keep_out_of(self, arrays: Any) -> Any:
        self.raise_if(lambda: any(has_nan(np.asarray(x)) for x in tree.leaves(arrays)))
        return arrays
