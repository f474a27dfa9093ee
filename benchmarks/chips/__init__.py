"""Compiles kernels for GPUs that are not there, with Mesa's real compilers. See `other_chips.py`."""
