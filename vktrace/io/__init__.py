"""Reading and writing weights and data sets. Everything here works on NumPy arrays and needs no device."""

from vktrace.io.idx import load_idx
from vktrace.io.mnist_weights import load_mnist_weights, save_mnist_weights

__all__ = ["load_idx", "load_mnist_weights", "save_mnist_weights"]
