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
