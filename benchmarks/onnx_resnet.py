"""Times a float16 ONNX ResNet-50 with random weights and folded batch norms, as exporters write it.

python benchmarks/onnx_resnet.py [--batch N] [--profile]
"""

import argparse
import math
import time

import numpy as np
import onnx
from measuring import median_seconds
from onnx import helper, numpy_helper

import vktrace

# (width, blocks, stride)
STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))


def resnet50() -> onnx.ModelProto:
    generator = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights: list[onnx.TensorProto] = []

    def weight(scale: float, *shape: int) -> str:
        data = (generator.standard_normal(shape, np.float32) * scale).astype(np.float16)
        weights.append(numpy_helper.from_array(data, f"weight_{len(weights)}"))
        return weights[-1].name

    def node(op_type: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(op_type, inputs, [f"{op_type}_{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def conv(x: str, size: int, inputs: int, outputs: int, stride: int = 1, gain: float = 2.0) -> str:
        filters = weight(math.sqrt(gain / (size * size * inputs)), outputs, inputs, size, size)
        return node("Conv", x, filters, weight(0.02, outputs), strides=[stride] * 2, pads=[size // 2] * 4)

    x, inputs = node("Relu", conv("images", 7, 3, 64, 2)), 64
    x = node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for width, count, stride in STAGES:
        for number in range(count):
            y = node("Relu", conv(x, 1, inputs, width))
            y = node("Relu", conv(y, 3, width, width, 1 if number else stride))
            y = conv(y, 1, width, 4 * width, gain=0.2)
            shortcut = x if number else conv(x, 1, inputs, 4 * width, stride, gain=1.0)
            x, inputs = node("Relu", node("Add", y, shortcut)), 4 * width
    x = node("Flatten", node("GlobalAveragePool", x))
    logits = node("Gemm", x, weight(0.02, 1000, inputs), weight(0.02, 1000), transB=1)
    source, result = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT16, shape)
        for name, shape in (("images", ["batch", 3, 224, 224]), (logits, ["batch", 1000]))
    )
    graph = helper.make_graph(nodes, "resnet50", [source], [result], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--batch", type=int, default=1, help="images in each call")
    parser.add_argument("--profile", action="store_true", help="also time each kernel")
    options = parser.parse_args()

    model = vktrace.onnx.load(resnet50())
    shape = (options.batch, 3, 224, 224)
    images = vktrace.device_put(np.random.default_rng(1).standard_normal(shape).astype(np.float16))
    start = time.perf_counter()
    logits = np.asarray(model(images), np.float32)
    first_call = time.perf_counter() - start

    seconds = median_seconds(vktrace, lambda: model(images))

    exact = np.asarray(model.astype(np.float32)(images))
    error = np.abs(logits - exact).max() / np.abs(exact).max()
    if not error < 1e-2:
        raise SystemExit(f"The logits differ from those of float32 by {error:.1e} of the largest.")
    function, arguments = model.specialize({"images": images})
    dispatches = function.lower(*arguments).dispatch_count
    print(f"{images.device.name}, batch {options.batch}: {seconds * 1e3:.3f} ms a call")
    print(f"{dispatches} dispatches, first call {first_call:.1f} s, error {error:.1e}")
    if options.profile:
        print(vktrace.profile(function, *arguments))


if __name__ == "__main__":
    main()
