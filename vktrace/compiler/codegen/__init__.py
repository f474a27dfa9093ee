"""Fills the templates in `kernels/` with fused expressions."""
