"""The slots that all attention templates have. attention.glsl explains their names."""

from collections.abc import Sequence
from typing import Any

from vktrace.compiler.codegen.block import Block
from vktrace.compiler.codegen.shader import Launch, Shader, fill
from vktrace.compiler.fusion.access import element
from vktrace.compiler.index import Index, ravel, variable
from vktrace.compiler.sizes import ceil_div, round_up
from vktrace.compiler.templates.attention.flash import FlashPlan
from vktrace.compiler.templates.matrices import MATRIX_TYPES
from vktrace.core.graph import Node, Value


class Slots:
    def __init__(self, shader: Shader, node: Node) -> None:
        self.shader, self.results = shader, node.outputs
        self.plan: FlashPlan = node.params["plan"]
        arrays, self.formulas = node.inputs[: self.plan.array_count], node.inputs[self.plan.array_count :]
        self.formulas = self.formulas[: -len(arrays)] if self.plan.in_pieces else self.formulas
        by_query, by_key = [arrays[0], *arrays[3:]], list(arrays[1:3])
        self.own, self.other = (by_key, by_query) if self.plan.mode == "keys" else (by_query, by_key)
        self.node = node
        # For each result with rows of features: the arrays that hold it, and its place in each.
        stored = [(m.node.outputs[0], m.position) for m in shader.fusion.stored_members(shader.group)]
        self.homes = [stored, *([(x, element(x.type.size))] for x in node.outputs[1:] if x.type.ndim == 3)]
        self.batch = variable("batch", arrays[0].type.shape[0])
        self.dtype, self._common = arrays[0].type.dtype, self._write_common()

    def index(self, value: Value, *names: str) -> Index:
        shape = value.type.shape
        return ravel([self.batch, *map(variable, names, shape[1:])], shape)

    def read(self, values: Sequence[Value], names: Sequence[str], result: str) -> str:
        """A function's body that returns `result`, with one element of each value filled in."""
        block = Block(self.shader)
        found = [block.element(value, self.index(value, *names)) for value in values]
        block.lines.append(f"return {result.format(*found)};")
        return block.text()

    def row(self, block: Block, value: Value, name: str, conditions: list[str]) -> Index:
        """The row of `value` that the variable `name` picks. It runs on to the end of a block."""
        length = value.type.shape[1]
        size = self.plan.other if value in self.other else self.plan.own
        if value in self.own:  # Keys may attend to themselves.
            size = max(size, self.plan.own)
        return block.confine(variable(name, round_up(length, size)), length, conditions)

    def chunk(self, block: Block, value: Value, width: int) -> tuple[list[Index], list[str]]:
        """Neighbours in a row, and the conditions for that row to exist."""
        shape, conditions = value.type.shape, list[str]()
        row = self.row(block, value, "row", conditions)
        first = ravel([self.batch, row, variable("chunk", shape[2] // width) * width], shape)
        return [first + part for part in range(width)], conditions

    def modifiers(self, scale: Value, mask: Value, bias: Value) -> dict[str, str]:
        place = ["query", "key"]
        return {
            "scale": self.read([scale], [], "{}"),
            "mask": self.read([mask], place, "{}"),
            "bias": self.read([bias], place, "{}"),
        }

    def _dropout(self, gain: Value, words: Value, has_weights: Value) -> str:
        return fill(
            "attention/dropout.glsl",
            selects=str(self.plan.dropout == "select").lower(),
            gain=self.read([gain], [], "{}"),
            word=self.read([words], ["query", "word"], "{}"),
            has_weights=self.read([has_weights], ["query"], "{}"),
        )

    def _write_common(self) -> str:
        scale, mask, bias, may_skip, *rest = self.formulas
        rest, dropout = (rest[:-3], rest[-3:]) if self.plan.dropout else (rest, [])
        rest, inner = (rest[:-3], rest[-3:]) if self.plan.is_capped else (rest, [])
        save, conditions = Block(self.shader), list[str]()
        for result, name in zip(self.results[1:], ["peak", "total"], strict=False):
            if self.plan.mode == "forward" and result in self.shader.fusion.stored:
                index = ravel([self.batch, self.row(save, result, "query", conditions)], result.type.shape)
                save.write(result, index, name, conditions[:1])
        return fill(
            "attention/attention.glsl",
            **{
                **self.plan._asdict(),
                "mode": self.plan.mode.upper(),
                "divides": str(self.plan.divides).lower(),
                "dropout": self._dropout(*dropout) if dropout else "",
            },
            batches=scale.type.size,
            own_blocks=ceil_div(self.own[0].type.shape[1], self.plan.own),
            other_blocks=ceil_div(self.other[0].type.shape[1], self.plan.other),
            **self.modifiers(scale, mask, bias),
            capped=int(self.plan.is_capped),
            cap=fill("attention/cap.glsl", **self.modifiers(*inner)) if inner else "",
            drops=int(bool(dropout)),
            may_skip=self.read([may_skip], [], "{}"),
            span=self.read(rest[:3], ["query_block"], "uvec3({}, {}, {})"),
            saved=self.read(rest[3:], ["query"], "vec3({}, {}, {})" if rest[3:] else "vec3(0.0)"),
            save=save.text(),
        )

    def functions(self, is_packed: bool) -> str:
        """Loads of four floats, or of eight packed halves, and stores of four floats."""
        texts = []
        for side, values in (("own", self.own), ("other", self.other)):
            for number, value in enumerate(values):
                block = Block(self.shader)
                indices, conditions = self.chunk(block, value, 8 if is_packed else 4)
                if is_packed:
                    loaded = block.packed(value, [(index, conditions) for index in indices])
                else:
                    names = (block.element(value, index) for index in indices)
                    names = (block.unless_outside(conditions, name, 0, value.type.dtype) for name in names)
                    loaded = f"vec4({', '.join(names)})"
                block.lines.append(f"return {loaded};")
                kind = "uvec4" if is_packed else "vec4"
                texts.append(f"{kind} load_{side}{number}(uint row, uint chunk) {{\n    {block.text()}\n}}\n")
        for number, homes in enumerate(self.homes):
            block = Block(self.shader)
            indices, conditions = self.chunk(block, self.results[0], 4)
            for index, part in zip(indices, "xyzw", strict=True):
                for root, position in homes:
                    block.write(root, position.substitute({"element": index}), f"totals.{part}", conditions)
            texts.append(
                f"void store{number}(uint row, uint chunk, vec4 totals) {{\n    {block.text()}\n}}\n"
            )
        return "\n".join(texts)

    def launch(self, **slots: Any) -> Launch:
        batches, rows, _ = self.own[0].type.shape
        products = {"forward": 2, "queries": 3, "keys": 4}[self.plan.mode]
        return self.shader.launch(
            batches * ceil_div(rows, self.plan.own),
            flops=2 * products * rows * self.other[0].type.size,
            subgroup=self.shader.target.subgroup_size,
            # With few rows there is little to do for each load, so all loads must be in flight at once.
            loop_hint="[[unroll]]" if self.plan.own <= 2 else "[[dont_unroll]]",
            half=MATRIX_TYPES[self.dtype],
            result=MATRIX_TYPES[self.results[0].type.dtype],
            attention=self._common,
            **slots,
        )
