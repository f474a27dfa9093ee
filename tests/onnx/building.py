"""Small models from ONNX's text syntax, and onnxruntime as the second opinion on them."""

import numpy as np
import onnx
import onnxruntime

import vktrace


def build(text, opset=18, **initializers):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in initializers.items())
    return model


def load(text, opset=18, **initializers):
    return vktrace.onnx.load(build(text, opset, **initializers))


def second_opinion(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return onnxruntime.InferenceSession(source, options).run(None, inputs)


def assert_matches_onnxruntime(model, *calls, tolerance=1e-5):
    """Each of `calls` is a dict of inputs. Returns the imported model."""
    prepared = vktrace.onnx.backend.prepare(model)
    for inputs in calls:
        results = zip(
            prepared.model.outputs, prepared.run(inputs), second_opinion(model, inputs), strict=True
        )
        for port, actual, expected in results:
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=port.name, strict=True)
    return prepared.model


def primitives(model, inputs):
    """The names of the primitives that the model traces to."""
    function, arguments = model.specialize(inputs)
    return [node.primitive.name for node in function.trace(*arguments)[0].nodes]


def one_node(name, inputs, outputs=1, *, stored=(), version=18, domain="com.microsoft", **attributes):
    """A model of one node, and its feed. An input that is None is left out, as is an output that is ""."""
    arrays = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs) if x is not None}
    constants = {f"x{n}" for n in stored}
    feed = {key: x for key, x in arrays.items() if key not in constants}
    results = [f"y{n}" for n in range(outputs)] if isinstance(outputs, int) else outputs
    names = ["" if x is None else f"x{n}" for n, x in enumerate(inputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(name, names, results, "node", domain=domain, **attributes)],
        "graph",
        [
            onnx.helper.make_tensor_value_info(key, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for key, x in feed.items()
        ],
        [onnx.ValueInfoProto(name=result) for result in results if result],
        [onnx.numpy_helper.from_array(x, key) for key, x in arrays.items() if key in constants],
    )
    opsets = [onnx.helper.make_opsetid("", version), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def program(model, inputs):
    function, arguments = model.specialize(inputs)
    return function.lower(*arguments)
