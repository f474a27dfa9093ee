"""Compiles a function for bare types, for tests that count."""

import vktrace


def f32(*shape):
    return vktrace.ShapeDtypeStruct(shape, "float32")


def lower(function, *args, **options):
    return vktrace.jit(function, **options).lower(*args)


def predict(layers, x):
    for w, b in layers[:-1]:
        x = vktrace.numpy.maximum(x @ w.T + b, 0)
    w, b = layers[-1]
    return x @ w.T + b


LAYERS = [(f32(128, 784), f32(128)), (f32(64, 128), f32(64)), (f32(10, 64), f32(10))]
