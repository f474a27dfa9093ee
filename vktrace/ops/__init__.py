"""Primitives by family. Shape rule, NumPy meaning, derivative and batching stand together."""
