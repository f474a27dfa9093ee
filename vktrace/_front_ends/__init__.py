"""What the importers of ONNX files and of PyTorch modules have in common.

JAX's modules need none of it: their shapes are fixed, their weights are arguments, and their layers arrive
already spelled in operations as small as our primitives.
"""
