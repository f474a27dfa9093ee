"""Times padded calls beside exact ones, for an ONNX model of MiniLM's shape with random weights.

python benchmarks/varying_lengths.py [--batch N] [--dtype float16] [--lengths N ...]
"""

import argparse
import statistics
import time

import numpy as np
import onnx
from onnx import helper, numpy_helper

import vktrace

WIDTH, HEADS, LAYERS, VOCABULARY, POSITIONS = 384, 12, 6, 30522, 512
# The middles of eight equal parts of 1 to 256, less one, so that no length fills its tiles by luck.
LENGTHS = tuple(range(15, 256, 32))


def minilm() -> onnx.ModelProto:
    generator = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    stored: list[onnx.TensorProto] = []

    def constant(data: object) -> str:
        stored.append(numpy_helper.from_array(np.asarray(data), f"stored_{len(stored)}"))
        return stored[-1].name

    def weight(*shape: int) -> str:
        return constant(generator.standard_normal(shape, np.float32) * np.float32(0.05))

    def node(op_type: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{op_type}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def dense(x: str, inputs: int = WIDTH, outputs: int = WIDTH) -> str:
        return node("Add", node("MatMul", x, weight(inputs, outputs)), weight(outputs))

    def norm(x: str, y: str) -> str:
        return node("LayerNormalization", node("Add", x, y), constant(np.ones(WIDTH, "f4")), weight(WIDTH))

    def heads(x: str, *order: int) -> str:
        return node("Transpose", node("Reshape", dense(x), constant([0, 0, HEADS, -1])), perm=order)

    places = node("Slice", weight(POSITIONS, WIDTH), constant([0]), node("Shape", "tokens", start=1))
    x = norm(node("Gather", weight(VOCABULARY, WIDTH), "tokens"), places)
    mask = node("Cast", node("Unsqueeze", "mask", constant([1, 2])), to=onnx.TensorProto.FLOAT)
    bias = node("Mul", node("Sub", constant(np.float32(1)), mask), constant(np.finfo(np.float32).min))
    for _ in range(LAYERS):
        products = node("MatMul", heads(x, 0, 2, 1, 3), heads(x, 0, 2, 3, 1))
        scores = node("Add", node("Div", products, constant(np.float32((WIDTH // HEADS) ** 0.5))), bias)
        mixed = node(
            "Transpose", node("MatMul", node("Softmax", scores), heads(x, 0, 2, 1, 3)), perm=(0, 2, 1, 3)
        )
        x = norm(x, dense(node("Reshape", mixed, constant([0, 0, WIDTH]))))
        x = norm(x, dense(node("Gelu", dense(x, WIDTH, 4 * WIDTH)), 4 * WIDTH, WIDTH))
    axes = ["batch", "length"]
    inputs = [
        helper.make_tensor_value_info(name, onnx.TensorProto.INT64, axes) for name in ("tokens", "mask")
    ]
    output = helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [*axes, WIDTH])
    graph = helper.make_graph(nodes, "minilm", inputs, [output], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)])


def call_seconds(models: list[vktrace.onnx.Model], inputs: tuple[np.ndarray, ...], calls: int) -> list[float]:
    """Each model's median, from the call to its finished result. They take turns, to meet the same clocks."""
    samples: list[list[float]] = [[] for _ in models]
    for _ in range(calls):
        for model, own in zip(models, samples, strict=True):
            start = time.perf_counter()
            model(*inputs).block_until_ready()
            own.append(time.perf_counter() - start)
    return list(map(statistics.median, samples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--dtype", default="float32", choices=["float32", "float16"])
    parser.add_argument("--lengths", type=int, nargs="+", default=LENGTHS)
    parser.add_argument("--calls", type=int, default=100, help="of each model at each length")
    options = parser.parse_args()

    proto, generator = minilm(), np.random.default_rng(0)
    models = [vktrace.onnx.load(proto, varying_axes=pads).astype(options.dtype) for pads in (False, True)]

    def sentences(length: int) -> tuple[np.ndarray, ...]:
        tokens = generator.integers(0, VOCABULARY, (options.batch, length))
        return tokens, np.ones_like(tokens)

    # A model pads nothing until a length has changed, so its first call must not be a timed one.
    models[1](*sentences(2))
    print(f"{vktrace.devices()[0].name}, {options.dtype}, batch {options.batch}")
    print("length  exact ms  padded ms  ratio  difference")
    ratios = []
    for length in options.lengths:
        inputs = sentences(length)
        exact, padded = (np.asarray(model(*inputs), np.float32) for model in models)
        seconds = call_seconds(models, inputs, options.calls)
        ratios.append(seconds[1] / seconds[0])
        times = f"{seconds[0] * 1e3:8.3f}  {seconds[1] * 1e3:9.3f}  {ratios[-1]:5.2f}"
        print(f"{length:6}  {times}  {np.abs(exact - padded).max():10.1e}", flush=True)
    print(f"A padded call costs {statistics.mean(ratios):.2f} times the exact shape's, on average.")


if __name__ == "__main__":
    main()
