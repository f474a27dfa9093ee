"""Ordinary JAX programs, by field. They use float32 and the default precision, unless named `bf16`.

A program takes a `Kit` and returns a `Case`. `catalogue.py` lists them all, with their targets.
"""
