"""Attention as a layer."""

from dataclasses import dataclass
from typing import Any

from vktrace import nn, random
from vktrace.core.errors import ShapeError
from vktrace.layers._base import Key, Layer, Tree, require_counts, shape_of
from vktrace.layers._dense import Dense

_LAYOUT = "[batch, length, features]"


@dataclass(frozen=True)
class MultiHeadAttention(Layer):
    """Self-attention over `[batch, length, features]`, with an output of the same shape.

    With `causal`, a position sees only itself and earlier ones. `apply` also takes a boolean `mask` that
    broadcasts to `[batch, heads, queries, keys]`, and a `context` of the same width to attend to instead.
    """

    heads: int
    causal: bool = False
    use_bias: bool = True

    def __post_init__(self) -> None:
        require_counts(self, "heads")

    def init(self, key: Key, x: Any) -> tuple[Tree, Tree]:
        width = shape_of(self, x, _LAYOUT, 3, 3)[-1]
        if width % self.heads:
            raise ShapeError(f"MultiHeadAttention's {self.heads} heads must divide its {width} features.")
        projection = Dense(width, self.use_bias)
        names = ("query", "key", "value", "output")
        return {name: projection.init(random.fold_in(key, n), x)[0] for n, name in enumerate(names)}, {}

    def apply(
        self,
        params: Tree,
        state: Tree,
        x: Any,
        *,
        training: bool = False,
        key: Key = None,
        mask: Any = None,
        context: Any = None,
    ) -> tuple[Any, Tree]:
        shape = shape_of(self, x, _LAYOUT, 3, 3)
        projection = Dense(shape[-1], self.use_bias)

        def heads(name: str, source: Any) -> Any:
            batch, length, width = shape_of(self, source, _LAYOUT, 3, 3)
            projected, _ = projection.apply(params[name], {}, source)
            return projected.reshape(batch, length, self.heads, width // self.heads)

        source = x if context is None else context
        mixed = nn.dot_product_attention(
            heads("query", x), heads("key", source), heads("value", source), mask=mask, is_causal=self.causal
        )
        return projection.apply(params["output"], {}, mixed.reshape(shape))[0], state
